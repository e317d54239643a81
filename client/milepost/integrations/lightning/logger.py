"""The logger: metrics, hyperparameters and step records."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from milepost._integration import RunHandle
from milepost.integrations._arguments import numbers
from milepost.integrations.lightning import hooks
from milepost.integrations.lightning.steps import Steps
from milepost.recorder import RemoteCheckpointRecorder
from milepost.run import ExperimentRun


class MilepostLogger(Logger):
    """Sends what is logged, and a StepRecord for each optimizer step. It leaves the run open."""

    def __init__(self, run: ExperimentRun | RemoteCheckpointRecorder) -> None:
        self.handle = RunHandle(run)
        self._run = self.handle.run
        self.trainer: Trainer | None = None

    @property
    def name(self) -> str:
        return self.handle.address.project

    @property
    def version(self) -> str:
        return self.handle.address.run

    @property
    def experiment(self) -> ExperimentRun:
        return self._run

    @rank_zero_only
    def log_hyperparams(self, params: dict[str, Any] | Namespace, *args: Any, **kwargs: Any) -> None:
        self._run.log_config(params)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        # Lightning's count for loggers is not that of its checkpoints, by which a resume cuts the history.
        step = self.trainer.global_step if self.trainer else step
        self._run.log_metrics(step or 0, numbers(metrics))

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """The one call in which Lightning shows a logger the model, and so the trainer."""
        try:
            trainer = model.trainer
        except (AttributeError, RuntimeError):  # it is no LightningModule, or no Trainer has it
            return
        attach(self, trainer)


def attach(logger: MilepostLogger, trainer: Trainer) -> None:
    hooks.attach(trainer, logger.handle)
    logger.trainer = trainer
    if not any(isinstance(each, Steps) for each in hooks.callbacks(trainer)):
        hooks.callbacks(trainer).insert(0, Steps(logger.experiment))  # a step is logged before it is saved
