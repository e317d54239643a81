"""One rank of an FSDP2 job over NCCL: `RUN MEETING-FILE SIZE RANK`. It exits with 0 only if all went well."""

import os
import sys

import pytest
import torch
import torch.distributed.checkpoint as DCP
from torch.distributed.fsdp import fully_shard

from milepost import DeserializeError, ExperimentRun, RemoteCheckpointRecorder, RngState
from milepost.integrations import dcp
from milepost.integrations.torch import clip_gradients

name, meeting, size, rank = *sys.argv[1:3], *map(int, sys.argv[3:])
# NCCL lets ranks share a GPU only if it takes them for separate machines, which then talk over loopback.
os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_NET="Socket", NCCL_IB_DISABLE="1")
os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
torch.cuda.set_device(0)
torch.distributed.init_process_group("nccl", f"file://{meeting}", rank=rank, world_size=size)


def new_state(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(32, 513), torch.nn.Dropout(0.2), torch.nn.Linear(513, 1))
    for module in (model[0], model.cuda()):
        fully_shard(module)
    torch.manual_seed(seed + rank)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=True), "rng": RngState()}


def train(state, steps):
    for step in steps:
        state["optimizer"].zero_grad()
        loss = state["model"](torch.randn(8, 32, device="cuda")).square().mean()
        loss.backward()
        run.log_step(clip_gradients(state["optimizer"], 1.0, step=step, loss=loss))
        state["optimizer"].step()
    return weights(state)


def weights(state):
    return torch.cat([each.full_tensor().flatten() for each in state["model"].parameters()])


with ExperimentRun(name) as run:
    recorder, state = RemoteCheckpointRecorder(run), new_state(0)
    assert recorder.resume(state) is None
    saved = train(state, range(1, 4))
    saving = dcp.async_save(state, recorder, step=3)
    expected = train(state, range(4, 9))
    history = run.steps()
    assert saving.result().step == 3
    whole = recorder.load(keys="model", device="cuda")["model"]
    assert torch.equal(torch.cat([each.flatten() for each in whole.values()]), saved)

    with pytest.raises(DeserializeError):  # when one rank cannot load, all raise
        recorder.resume({"model": {"2.bias": torch.zeros(2 if rank == 0 else 1, device="cuda")}})
    state = new_state(10)
    assert recorder.resume(state).step == 3
    assert torch.equal(train(state, range(4, 9)), expected)
    assert rank or run.steps() == history

    dcp.save(state, recorder, step=8)
    dcp.load(state := new_state(20), recorder)
    assert torch.equal(weights(state), expected)

    DCP.save({"model": state["model"]}, storage_writer=dcp.MilepostStorageWriter(recorder, step=9))
    state = new_state(30)
    DCP.load({"model": state["model"]}, storage_reader=dcp.MilepostStorageReader(recorder, step=9))
    assert torch.equal(weights(state), expected)
torch.distributed.destroy_process_group()
