"""A LightningCLI program: `PACKAGE ARGUMENTS...`. Lightning's other package seems to be absent."""

import importlib
import os
import signal
import sys

import torch

PACKAGE = sys.argv.pop(1)
sys.modules["lightning" if PACKAGE == "pytorch_lightning" else "pytorch_lightning"] = None
pl, cli = importlib.import_module(PACKAGE), importlib.import_module(f"{PACKAGE}.cli")


class Model(pl.LightningModule):
    def __init__(self, loss: torch.nn.Module, interrupt_at: int = -1):
        super().__init__()
        self.save_hyperparameters()
        self.layer, self.loss = torch.nn.Linear(2, 1), loss

    def training_step(self, batch):
        if self.global_step == self.hparams.interrupt_at:
            os.kill(os.getpid(), signal.SIGINT)
        return self.loss(self.layer(batch), batch[:, :1])

    def test_step(self, batch):
        self.log("tested", self.layer.weight.sum())

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(2, 2))

    test_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


signal.signal(signal.SIGINT, signal.default_int_handler)
trainer = cli.LightningCLI(Model).trainer
print("loaded", Model.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).loss)
