"""Two ranks that save with torch's own DCP, into the folder that the argument names."""

import multiprocessing
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

PLACEMENTS = {"rows": Shard(0), "columns": Shard(1), "middle": Shard(1), "one": Shard(0), "same": Replicate()}


def tensors():
    shapes = {"rows": (301, 500), "columns": (1100, 2001), "middle": (3, 5, 2), "one": (1, 3), "same": (4,)}
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def save(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    model = {name: distribute_tensor(each, mesh, [PLACEMENTS[name]]) for name, each in tensors().items()}
    state = {"model": model, "step": 7, f"rank{rank}": torch.tensor(rank)}
    dcp.save(state, checkpoint_id=folder / "together")
    dcp.save(state, checkpoint_id=folder / "apart", **({"use_collectives": False} if CAN_SAVE_APART else {}))
    dist.barrier()
    dist.destroy_process_group()


CAN_SAVE_APART = torch.__version__ >= "2.9"

if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=save, args=(rank, Path(sys.argv[1]))) for rank in range(2)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
    sys.exit(any(each.exitcode for each in ranks))
