"""The logger: metrics, hyperparameters and step records."""

import contextlib
import os
from argparse import Namespace
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from milepost.errors import InvalidRequest
from milepost.integrations._arguments import numbers
from milepost.integrations.lightning.packages import Logger, Trainer, rank_zero_only
from milepost.integrations.lightning.runs import handle_of
from milepost.integrations.lightning.weights import is_fitting, step_of
from milepost.recorder import RemoteCheckpointRecorder
from milepost.run import ExperimentRun
from milepost_core.protocol import wire

# An outage must not hold up the end of `fit`. What is unsent by then is sent later, or spooled.
_FLUSH_SECS = 5
_VALUE_CHARACTERS = 4096
# True during a call whose step is Lightning's count of batches, and not one that the user chose.
counted_by_lightning = ContextVar("counted_by_lightning", default=False)


class MilepostLogger(Logger):
    """Sends what is logged, and a StepRecord for each optimizer step. It leaves the run open.

    Args:
        run: A run, its recorder, or its name. One given by name ends with the process.
        save_dir: Where Lightning may put local files. By default, the Trainer's `default_root_dir`.
    """

    def __init__(
        self,
        run: str | ExperimentRun | RemoteCheckpointRecorder,
        save_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self.handle = handle_of(run)
        self.trainer: Trainer | None = None
        self._run, self._save_dir = self.handle.run, save_dir
        self._last_step = -1

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"trainer": None}  # a Trainer attaches itself whenever it starts

    @property
    def name(self) -> str:
        return self.handle.address.project

    @property
    def version(self) -> str:
        return self.handle.address.run

    @property
    def save_dir(self) -> str:
        return os.fspath(self._save_dir or (self.trainer.default_root_dir if self.trainer else os.getcwd()))

    @property
    def root_dir(self) -> str:
        return os.path.join(self.save_dir, self.name)

    @property
    def log_dir(self) -> str:
        return os.path.join(self.root_dir, self.version)

    @property
    def experiment(self) -> ExperimentRun:
        return self._run

    @rank_zero_only
    def log_hyperparams(self, params: dict[str, Any] | Namespace, *args: Any, **kwargs: Any) -> None:
        """As TensorBoard's logger does, it also takes `metrics` and their `step`."""
        if isinstance(params, dict):  # LightningCLI's note to itself
            params = {name: value for name, value in params.items() if name != "_instantiator"}
        try:
            self._run.log_config({} if params is None else params)
        except InvalidRequest:  # a table of class weights, say, is too large for a config
            items = params.items() if isinstance(params, Mapping) else vars(params).items()
            self._run.log_config({name: _abridged(value) for name, value in items})
        given = dict(zip(("metrics", "step"), args, strict=False)) | kwargs
        if (metrics := given.get("metrics")) is not None:
            self.log_metrics(
                metrics if isinstance(metrics, Mapping) else {"hp_metric": metrics}, given.get("step")
            )

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Without a `step`, it takes the Trainer's. Without a Trainer, it takes the one after the last."""
        values = numbers(metrics)
        # Lightning's count for loggers is not that of its checkpoints, by which a resume cuts the history.
        if self.trainer and (step is None or counted_by_lightning.get()):
            step = step_of(self.trainer)
            if counted_by_lightning.get() and not is_fitting(self.trainer):
                values.pop("epoch", None)  # it is not the checkpoint's, and would replace what `fit` logged
        self._last_step = self._last_step + 1 if step is None else step
        self._run.log_metrics(self._last_step, values)

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """A run keeps no graph."""

    @rank_zero_only
    def finalize(self, status: str) -> None:
        """After a success, send what has been logged. Otherwise an error here would hide the first one."""
        if status == "success":
            with contextlib.suppress(TimeoutError):
                self._run.flush(_FLUSH_SECS)


def _abridged(value: Any) -> Any:
    fits = len(str(wire.plain(value, other=str))) <= _VALUE_CHARACTERS
    return value if fits else f"{str(value)[:_VALUE_CHARACTERS]}..."
