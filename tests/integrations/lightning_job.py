"""A small Lightning job. Importing it imports Lightning, so tests do that only when they run."""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.tuner import Tuner

from milepost.integrations.lightning import MilepostCheckpointIO, MilepostLogger, resume_path

__all__ = [
    "LambdaCallback",
    "MilepostCheckpointIO",
    "MilepostLogger",
    "ModelCheckpoint",
    "Tuner",
    "resume_path",
]

# By epoch. The best comes early, so that it has to be remembered across a resume.
SCORES = [5.0, 1.0, 4.0, 3.0, 2.0, 6.0]
ODD = {
    "root": Path("/data"),
    "dtype": torch.float32,
    "layer": torch.nn.GELU,
    "flags": argparse.Namespace(a=1),
}


class Net(lightning.LightningModule):
    def __init__(self, width=8, lr=0.05, odd=ODD, activation=torch.tanh):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.first, self.second = torch.nn.Linear(4, width), torch.nn.Linear(width, 1)
        self.losses, self.norms, self.clipped = [], [], []

    def training_step(self, batch):
        loss = (self.second(self.first(batch).tanh()) - batch.sum(1, keepdim=True)).square().mean()
        self.log("train_loss", loss)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.log("score", SCORES[self.current_epoch], sync_dist=True)

    def test_step(self, batch):
        self.log("tested", self.first.weight.sum())

    def norm(self):
        return torch.cat([p.grad.flatten() for p in self.parameters()]).norm().item()

    def on_before_optimizer_step(self, optimizer):
        self.norms.append(self.norm())

    def optimizer_step(self, *args):
        super().optimizer_step(*args)
        self.clipped.append(self.norm())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5, 13], 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(loss := super().training_step(batch))
        self.optimizers().step()
        return loss


def data(batches=3):
    rows = torch.randn(4 * batches, 4, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.DataLoader(rows, batch_size=4)


def top_two(folder, **options):
    return ModelCheckpoint(folder, **{"monitor": "score", "save_top_k": 2, "save_last": True} | options)


def trainer(run, *callbacks, **options):
    """With no run, it keeps to the local disk."""
    return lightning.Trainer(
        **{
            "accelerator": "cpu",
            "max_epochs": 6,
            "log_every_n_steps": 1,
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "callbacks": list(callbacks),
            "logger": MilepostLogger(run) if run else False,
            "plugins": [MilepostCheckpointIO(run)] if run else [],
        }
        | options
    )


def fit(trainer, model=None, batches=3, **options):
    model = model or Net()
    trainer.fit(model, data(batches), data(1), ckpt_path=resume_path(trainer, **options))
    return model


def at_step(step, act):
    return LambdaCallback(on_train_batch_end=lambda trainer, *_: trainer.global_step == step and act())


class ByEpoch(Net):
    def training_step(self, batch):
        self.log("fit", [3.0, 1.0, 2.0][self.current_epoch], on_step=False, on_epoch=True)
        return super().training_step(batch)
