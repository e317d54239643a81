"""One rank of a scenario: `SCENARIO FOLDER RANK RANKS`. It exits with 0 only if all went as it should."""

import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as stock
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import milepost
from milepost import RemoteCheckpointRecorder, RngState
from milepost.integrations import dcp

scenario, folder, rank, size = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
torch.set_num_threads(1)
dist.init_process_group("gloo", f"file://{folder}/meeting-{scenario}-{size}", rank=rank, world_size=size)
mesh = init_device_mesh("cpu", (size,))
recorder = RemoteCheckpointRecorder()
PLAIN = {7: "seven", "7": {}, "pair": (1, 2.0)}


def network(seed):
    """With a tied pair, a layer of one row, and statistics that each rank keeps for itself."""
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(400, 400), torch.nn.BatchNorm1d(400), torch.nn.Dropout(0.2)]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(400, 400), torch.nn.Linear(400, 1))
    model[3].weight = model[0].weight
    fully_shard(model, mesh=mesh)
    torch.manual_seed(seed + rank)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-6)


def train(model, optimizer, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 400)).square().mean().backward()
        optimizer.step()


def whole(model, optimizer):
    state = {"model": dict(model.named_parameters(remove_duplicate=False))}
    state["optimizer"] = optimizer.state_dict()["state"]
    return torch.utils._pytree.tree_map_only(DTensor, lambda each: each.detach().full_tensor(), state)


def keep(name, value):
    if rank == 0:
        torch.save(value, folder / name)


def assert_equal(found, name):
    torch.testing.assert_close(found, torch.load(folder / name), rtol=0, atol=0)


def spread(tensor, *placements, over=mesh):
    return distribute_tensor(tensor, over, placements, src_data_rank=None)


def large(seed):
    return torch.randn(2048, 2048, generator=torch.Generator().manual_seed(seed))


def nearly_alike():
    values = torch.zeros(200, 2048)
    values[50 + rank, 0] = 1
    return values


def train_and_save():
    model, optimizer = network(0)
    state = {"model": model, "optimizer": optimizer, "rng": RngState(), "plain": PLAIN, f"own{rank}": rank}
    train(model, optimizer)
    with pytest.raises(milepost.UnsupportedRecord, match=r"'model.0.weight'.*integrations\.dcp\.save"):
        recorder.record(state)
    assert dcp.save(state, recorder, step=2).version == 1
    train(model, optimizer)
    future = dcp.async_save(state, recorder, step=4)
    keep("saved", whole(model, optimizer))
    train(model, optimizer)
    assert future.result().delta_from == 1
    keep("unbroken", whole(model, optimizer))
    torch.save(model[1].running_mean, folder / f"statistics{rank}")


def resume():
    model, optimizer = network(99)
    state = {"model": model, "optimizer": optimizer, "rng": RngState(), "plain": None}
    with warnings.catch_warnings(record=True, action="always") as heard:
        assert recorder.resume(state).step == 4
    assert any("different values in 'model'." in str(each.message) for each in heard) == (size != 2)
    assert state["plain"] == PLAIN
    assert_equal(whole(model, optimizer), "saved")
    train(model, optimizer)
    if size == 2:
        assert_equal(whole(model, optimizer), "unbroken")
        assert_equal(model[1].running_mean, f"statistics{rank}")
        assert dcp.save(state, recorder, step=6).is_delta()
        dist.barrier()
        if rank == 0:
            recorder.delete(3)


def save_layouts():
    state = {"rows": spread(large(1), Shard(0)), "copies": spread(large(2), Replicate()), "plain": large(3)}
    state |= {"columns": spread(large(4)[:301, :303], Shard(1)), "per_rank": nearly_alike()}
    state["drifted"] = DTensor.from_local(torch.full((2,), rank), mesh, [Replicate()])
    dcp.save(state, recorder)
    for wrong, error in [
        ({"w": DTensor.from_local(torch.ones(2), mesh, [Partial()])}, "partial sum"),
        ({"w": spread(torch.arange(16), _StridedShard(0, split_factor=2))}, "not one block"),
        ({f"w{rank}": spread(torch.ones(4), Shard(0))}, "do not make up its shape"),
        ({"w": object() if rank else 1}, "only pickle"),
    ]:
        with pytest.raises(milepost.UnsupportedRecord, match=error):
            dcp.save(wrong, recorder)
    with pytest.raises(milepost.InvalidRequest, match="another name or step"):
        dcp.save({}, recorder, step=rank)

    state = {"columns": spread(torch.zeros(301, 303), Shard(0)), "per_rank": torch.zeros(200, 2048)}
    state["drifted"] = spread(torch.tensor([9, 9]), Replicate())
    with pytest.raises(milepost.DeserializeError, match="does not fit"):
        dcp.load(state | {"plain": torch.zeros(2048, 2048 + rank)}, recorder)
    assert not state["per_rank"].any()  # no rank has begun
    assert dcp.load(state, recorder).version == 1
    assert torch.equal(state["columns"].full_tensor(), large(4)[:301, :303])
    assert torch.equal(state["per_rank"], nearly_alike())
    assert state["drifted"].to_local().tolist() == [rank, rank]
    with pytest.raises(milepost.CheckpointNotFound):
        dcp.load(state, recorder, version=9)


def load_rows():
    state = {"rows": spread(torch.zeros(2048, 2048), Shard(0))}
    dcp.load(state, recorder)
    assert torch.equal(state["rows"].to_local(), large(1).chunk(size)[rank])


def stock_calls():
    def template(model, optimizer):
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "plain": {7: None, "pair": None}}

    def no_pickle(*_, **__):
        raise AssertionError("something was pickled")

    model, optimizer = network(0)
    train(model, optimizer)
    expected, fresh = whole(model, optimizer), network(1)
    torch.save = torch.load = no_pickle
    writer = dcp.MilepostStorageWriter(recorder, "stock", step=2)
    state = template(model, optimizer) | {"plain": {7: "seven", "pair": (1, 2.0)}}
    stock.save(state, storage_writer=writer)
    stock.async_save(state, storage_writer=writer).result()
    assert rank or (writer.entry.version, writer.entry.delta_from) == (2, 1)

    with pytest.raises(stock.CheckpointException, match="is empty in the template"):
        raw = {"optimizer": {"state": {}}}
        stock.load(raw, storage_reader=dcp.MilepostStorageReader(recorder))
    state = template(*fresh)
    stock.load(state, storage_reader=dcp.MilepostStorageReader(recorder, "stock"))
    set_state_dict(*fresh, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    torch.testing.assert_close(whole(*fresh), expected, rtol=0, atol=0)
    assert state["plain"] == {7: "seven", "pair": (1, 2.0)}

    # What torch did not save also lands in the template's own tensors.
    array = torch.arange(8.0).reshape(4, 2)
    if rank == 0:
        recorder.record({"whole": array.numpy(), "rows": array.numpy()}, "numpy")
    dist.barrier()
    own = {"whole": torch.zeros(4, 2), "rows": spread(torch.zeros(4, 2), Shard(0))}
    stock.load(dict(own), storage_reader=dcp.MilepostStorageReader(recorder, "numpy"))
    assert torch.equal(own["whole"], array)
    assert torch.equal(own["rows"].full_tensor(), array)


def fail():
    future = dcp.async_save({"rows": spread(large(1), Shard(0))}, recorder, step=5)
    with pytest.raises(milepost.RecorderError, match=r"at step 5 failed: .*lost touch"):
        recorder.wait()
    assert future.exception()


globals()[scenario]()
recorder.run.finish()
dist.destroy_process_group()
