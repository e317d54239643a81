"""What the examples of many ranks share: starting the ranks on this machine's CPU, in place of torchrun.

Each rank gets an empty folder and an empty cache of its own, as it would on a new machine.
"""

import hashlib
import multiprocessing
import multiprocessing.connection
import os
import socket
import sys
import tempfile


def launch(train, ranks, *arguments):
    with tempfile.TemporaryDirectory() as root, socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
        probe.close()
        context = multiprocessing.get_context("fork")
        running = [
            context.Process(target=_be_rank, args=(train, arguments, rank, ranks, port, f"{root}/{rank}"))
            for rank in range(ranks)
        ]
        for process in running:
            process.start()
        try:
            while running:
                multiprocessing.connection.wait([process.sentinel for process in running])
                for ended in [process for process in running if not process.is_alive()]:
                    running.remove(ended)
                    if ended.exitcode:
                        sys.exit(f"a rank has ended with status {ended.exitcode}")
        finally:
            for process in running:
                process.join(5)
                process.kill()


def _be_rank(train, arguments, rank, ranks, port, folder):
    os.mkdir(folder)
    os.chdir(folder)
    tempfile.tempdir = folder
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks)
    )
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), MILEPOST_CACHE_DIR=f"{folder}/cache")
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    train(*arguments)


def report(step, held, weights):
    """`held` is how many of the weights' values this rank keeps state for. The weights are whole arrays."""
    digest = hashlib.sha256(b"".join(each.tobytes() for each in weights)).hexdigest()[:16]
    share = held / sum(each.size for each in weights)
    if os.environ.get("RANK", "0") == "0":
        print(f"stopped at step {step}; rank 0 holds {share:.0%} of the state; weights {digest}", flush=True)


def torch_weights(model):
    """How many values this rank holds, and the whole weights. Every rank must call it."""
    import torch

    parameters = list(model.parameters())
    if ("deepspeed" in sys.modules and hasattr(parameters[0], "ds_id")) or hasattr(
        parameters[0], "_hp_mapping"
    ):
        from deepspeed.utils import safe_get_full_fp32_param

        def held(each):  # under ZeRO 3, or else 2
            if hasattr(each, "ds_tensor"):
                return each.ds_tensor.numel()
            return each._hp_mapping.hp_fragment_address.numel if each._hp_mapping else 0

        return sum(map(held, parameters)), [safe_get_full_fp32_param(each).numpy() for each in parameters]
    with torch.no_grad():
        own = [each.to_local() if hasattr(each, "to_local") else each for each in parameters]
        whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in parameters]
    return sum(each.numel() for each in own), [each.detach().numpy() for each in whole]


def deepspeed_on_the_cpu():
    """Call it before anything else imports DeepSpeed. With GPUs it is not needed."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it would compile C++


def fsdp_on_the_cpu():
    """On the CPU, accelerate would quietly train with DDP instead. With GPUs it is not needed."""
    from accelerate import DistributedType, PartialState

    PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU
