"""One rank of two, `KIND FOLDER RANK`, written so that every supported version of the frameworks runs it."""

import os
import sys

import torch
import torch.distributed.checkpoint as stock
import torch.distributed.fsdp
from torch.distributed._tensor import Shard, distribute_tensor
from torch.distributed.device_mesh import init_device_mesh

from milepost import RemoteCheckpointRecorder
from milepost.integrations import dcp

kind, folder, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
os.environ.update(
    GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1"
)
torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
recorder = RemoteCheckpointRecorder()

if kind == "trainer":
    from tests.integrations import trainer_job

    trainer_job.train(trainer_job.trainer(recorder.run, f"{folder}/output", max_steps=3, ddp_backend="gloo"))
else:
    mesh, whole = init_device_mesh("cpu", (2,)), torch.arange(60.0).reshape(5, 12)

    def sharded(factor):
        return {"w": distribute_tensor(factor * whole, mesh, [Shard(0)]), "factor": factor}

    dcp.async_save(sharded(1), recorder).result()
    recorder.resume(state := sharded(0))
    assert torch.equal(state["w"].full_tensor(), whole) and state["factor"] == 1
    stock.save(sharded(2), storage_writer=dcp.MilepostStorageWriter(recorder))
    stock.load(state, storage_reader=dcp.MilepostStorageReader(recorder))
    assert torch.equal(state["w"].full_tensor(), 2 * whole) and state["factor"] == 2
recorder.run.finish()
torch.distributed.destroy_process_group()
