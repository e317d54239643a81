"""Lightning's classes, from whichever of `lightning.pytorch` and `pytorch_lightning` are installed.

The two are copies that do not accept each other's objects, and a program may import either after this one.
So our base classes derive from both, and the classes for `isinstance` are unions.
"""

import functools
import importlib
import operator
import types
from typing import TYPE_CHECKING, Any

from milepost._integration import require_version

__all__ = [
    "Callback",
    "CheckpointIO",
    "DeepSpeedStrategy",
    "FSDPStrategy",
    "LightningModule",
    "Logger",
    "ModelCheckpoint",
    "ModelParallelStrategy",
    "OnExceptionCheckpoint",
    "SLURMEnvironment",
    "TorchCheckpointIO",
    "Trainer",
    "every",
    "rank_zero_only",
]


def _usable() -> list[str]:
    found, errors = [], []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            require_version(name.partition(".")[0])
            found.append(importlib.import_module(name).__name__)
        except Exception as error:  # an old or broken one must not keep a program from using the other
            errors.append(error)
    if not found:
        raise min(errors, key=lambda error: isinstance(error, ModuleNotFoundError))
    return found


_PACKAGES = _usable()


def every(path: str) -> tuple[Any, ...]:
    """Each package's object at a path such as `callbacks.Callback`."""
    return tuple(operator.attrgetter(path)(importlib.import_module(name)) for name in _PACKAGES)


def _both(path: str) -> type:
    return types.new_class(path.rpartition(".")[2], every(path))


def _either(path: str) -> Any:
    return functools.reduce(operator.or_, every(path))


if TYPE_CHECKING:
    from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
    from lightning.pytorch.loggers import Logger
    from lightning.pytorch.plugins.io import CheckpointIO, TorchCheckpointIO
    from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
    from lightning.pytorch.utilities import rank_zero_only
else:
    Callback = _both("Callback")
    CheckpointIO = _both("plugins.CheckpointIO")
    Logger = _both("loggers.Logger")

    DeepSpeedStrategy = _either("strategies.DeepSpeedStrategy")
    FSDPStrategy = _either("strategies.FSDPStrategy")
    LightningModule = _either("LightningModule")
    ModelCheckpoint = _either("callbacks.ModelCheckpoint")
    ModelParallelStrategy = _either("strategies.ModelParallelStrategy")
    OnExceptionCheckpoint = _either("callbacks.OnExceptionCheckpoint")
    Trainer = _either("Trainer")

    # One package's serves the other as well.
    SLURMEnvironment = every("trainer.connectors.checkpoint_connector.SLURMEnvironment")[0]
    TorchCheckpointIO = every("plugins.TorchCheckpointIO")[0]
    rank_zero_only = every("utilities.rank_zero_only")[0]
