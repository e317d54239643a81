"""Two ranks of a Lightning job with a sharded strategy that no example runs: `STRATEGY STEPS RUN`.

FSDP's first version is made for GPUs, so Lightning is kept from refusing the CPU and from offloading to it.
"""

import functools
import sys

import lightning
import torch
from lightning.pytorch import strategies
from torch.distributed import fsdp

from milepost import ExperimentRun
from milepost.integrations import fabric as checkpoints
from tests.integrations import lightning_job as job
from tests.rig.process import ROOT

sys.path.insert(0, str(ROOT / "examples"))
import launcher
from lightning_sharded import Regressor


def without_offloading(config):
    original = config.__init__
    config.__init__ = lambda self, *given, **named: original(
        self, *given, **named | {"offload_to_cpu": False}
    )


def fsdp_on_the_cpu(*connectors):
    for connector in connectors:
        connector._check_strategy_and_fallback = lambda _: None
    for name in ("FullStateDict", "FullOptimStateDict", "ShardedStateDict", "ShardedOptimStateDict"):
        without_offloading(getattr(fsdp, f"{name}Config"))
    original = fsdp.FullyShardedDataParallel.__init__

    @functools.wraps(original)
    def on_the_cpu(self, *given, **named):
        original(self, *given, **named | {"device_id": torch.device("cpu")})

    fsdp.FullyShardedDataParallel.__init__ = on_the_cpu


def fit(run, model, method, steps):
    if method == "gathered":
        strategy = strategies.ModelParallelStrategy(2, 1, save_distributed_checkpoint=False)
    else:
        strategy = strategies.FSDPStrategy(state_dict_type=method.removeprefix("fsdp-"))
    saver = job.ModelCheckpoint(monitor="loss", save_last=True)
    trainer = job.trainer(run, saver, strategy=strategy, devices=2, max_epochs=steps // 4)
    data = torch.utils.data.DataLoader(torch.randn(4 * 24 * 2, 32), batch_size=24)
    trainer.fit(model, data, ckpt_path=job.resume_path(trainer))


def loop(run, model, method, steps):
    fabric = lightning.Fabric(
        accelerator="cpu", devices=2, strategy=lightning.fabric.strategies.FSDPStrategy()
    )
    fabric.launch()
    model = fabric.setup_module(model)
    state = {
        "model": model,
        "optimizer": fabric.setup_optimizers(torch.optim.AdamW(model.parameters())),
        "step": 0,
    }
    checkpoints.resume(fabric, state, run)
    while state["step"] < steps:
        state["step"] += 1
        state["optimizer"].zero_grad()
        fabric.backward(model(torch.full((2, 32), state["step"] + fabric.global_rank / 2)))
        state["optimizer"].step()
    checkpoints.save(fabric, state, run, step=steps)


def train(method, steps, name):
    torch.manual_seed(0)
    model = Regressor()
    with ExperimentRun(name) as run:
        (loop if method == "fabric-fsdp" else fit)(run, model, method, int(steps))
    own = [getattr(each, "to_local", lambda each=each: each)().detach() for each in model.parameters()]
    rank, total = torch.distributed.get_rank(), sum(map(torch.sum, own))
    print(f"rank {rank} holds {sum(map(torch.numel, own))}: {total:.9f}")
    torch.distributed.destroy_process_group()


fsdp_on_the_cpu(
    lightning.pytorch.trainer.connectors.accelerator_connector._AcceleratorConnector,
    lightning.fabric.connector._Connector,
)
launcher.launch(train, 2, *sys.argv[1:])
