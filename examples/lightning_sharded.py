"""Lightning with a sharded model, on ranks that share no disk.

With a service running (`make run`): python examples/lightning_sharded.py [model-parallel|deepspeed|fabric]
Stop it and start it again: it goes on, and except with DeepSpeed also on another number of `--ranks`.
"""

import argparse
import os

import launcher
import lightning
import torch
from lightning.pytorch import strategies
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.fsdp import fully_shard

from milepost import ExperimentRun
from milepost.integrations import fabric as checkpoints
from milepost.integrations.lightning import MilepostCheckpointIO, MilepostLogger, resume_path

BATCH = 24


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(32, 512), torch.nn.GELU(), torch.nn.Linear(512, 1))

    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def forward(self, x):
        return torch.nn.functional.mse_loss(self.net(x), x[:, :4].sin().sum(1, keepdim=True))

    def training_step(self, batch):
        loss = self(batch)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


class DeepSpeedOnTheCpu(strategies.DeepSpeedStrategy):
    """With GPUs, use DeepSpeedStrategy as it is."""

    def setup_environment(self):
        self.parallel_devices = [torch.device("cpu", rank) for rank in range(self.num_processes)]
        strategies.DDPStrategy.setup_environment(self)


def fit(run, model, options):
    if options.method == "deepspeed":
        strategy = DeepSpeedOnTheCpu(stage=3, process_group_backend="gloo", logging_batch_size_per_gpu=BATCH)
    else:
        strategy = strategies.ModelParallelStrategy(data_parallel_size=options.ranks, tensor_parallel_size=1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=options.ranks,
        strategy=strategy,
        max_epochs=options.steps // 4,
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[ModelCheckpoint(monitor="loss", save_top_k=2, save_last=True)],
        logger=MilepostLogger(run),
        plugins=[MilepostCheckpointIO(run)],
    )
    rows = torch.randn(4 * BATCH * options.ranks, 32)
    data = torch.utils.data.DataLoader(rows, batch_size=BATCH)
    trainer.fit(model, data, ckpt_path=resume_path(trainer))
    return trainer.global_step


def loop(run, model, options):
    def shard(module, mesh):
        fully_shard(module.net, mesh=mesh["data_parallel"])
        return module

    strategy = lightning.fabric.strategies.ModelParallelStrategy(shard, options.ranks, 1)
    fabric = lightning.Fabric(accelerator="cpu", devices=options.ranks, strategy=strategy)
    fabric.launch()
    model = fabric.setup(model)
    optimizer = fabric.setup_optimizers(model.configure_optimizers())
    state = {"model": model, "optimizer": optimizer, "step": 0}
    checkpoints.resume(fabric, state, run)
    while state["step"] < options.steps:
        seed = state["step"] * options.ranks + fabric.global_rank
        optimizer.zero_grad()
        loss = model(torch.randn(BATCH, 32, generator=torch.Generator().manual_seed(seed)))
        fabric.backward(loss)
        optimizer.step()
        state["step"] += 1
        run.log_metrics(state["step"], {"loss": loss})
        if state["step"] % 4 == 0:
            checkpoints.save(fabric, state, run, step=state["step"])
    return state["step"]


def train(options):
    torch.manual_seed(0)
    model = Regressor()
    with ExperimentRun(os.environ.get("MILEPOST_RUN", f"examples/lightning-{options.method}")) as run:
        step = (loop if options.method == "fabric" else fit)(run, model, options)
    launcher.report(step, *launcher.torch_weights(model))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    methods = ["model-parallel", "deepspeed", "fabric"]
    parser.add_argument("method", nargs="?", default=methods[0], choices=methods)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    if options.method == "deepspeed":
        launcher.deepspeed_on_the_cpu()
    launcher.launch(train, options.ranks, options)
