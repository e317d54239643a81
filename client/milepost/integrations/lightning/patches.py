"""The steps of Lightning that ask no plugin, logger or callback, and so are wrapped.

A wrapper changes nothing for a Trainer that has nothing of Milepost's, or for a path that is not a run's.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

from milepost.integrations.lightning import hyperparameters, loading, logger, reading, resuming
from milepost.integrations.lightning.packages import every
from milepost.integrations.lightning.weights import note_step

_Own = Callable[..., Any]
# The key under which a checkpoint that is on its way to a constructor says where it came from.
_SOURCE = "milepost_source"


@functools.cache
def install() -> None:
    connectors = "trainer.connectors"
    for path, name, wrapper in [
        (f"{connectors}.checkpoint_connector._CheckpointConnector", "_select_ckpt_path", _begin),
        (f"{connectors}.checkpoint_connector._CheckpointConnector", "_parse_ckpt_path", _parse_path),
        (f"{connectors}.checkpoint_connector._CheckpointConnector", "resume_start", _restore),
        (f"{connectors}.logger_connector.logger_connector._LoggerConnector", "log_metrics", _log),
        ("core.saving", "pl_load", _read),
        ("core.saving", "_load_state", _build),
    ]:
        for owner in every(path):
            setattr(owner, name, _around(getattr(owner, name), wrapper))


def _around(own: _Own, wrapper: Any) -> _Own:
    return functools.wraps(own)(lambda *args, **options: wrapper(own, *args, **options))


def _begin(own: _Own, connector: Any, *args: Any, **options: Any) -> Any:
    """The first step of `fit`, `validate`, `test` and `predict`."""
    resuming.attach(connector.trainer)
    return own(connector, *args, **options)


def _parse_path(own: _Own, connector: Any, state_fn: Any, ckpt_path: Any, **options: Any) -> Any:
    """Lightning looks for "last" and "hpc" on the disk."""
    if (plugin := resuming.plugin_of(connector.trainer)) is None:
        return own(connector, state_fn, ckpt_path, **options)
    if found := resuming.resolve(connector.trainer, plugin, ckpt_path):
        return found
    try:
        return own(connector, state_fn, ckpt_path, **options)
    except ValueError as error:
        name = plugin.handle.run.name
        error.add_note(f"{name} has no such checkpoint either. Pass ckpt_path='milepost://{name}@VERSION'")
        raise


def _restore(own: _Own, connector: Any, *args: Any, **options: Any) -> None:
    """No callback sees a checkpoint that holds only weights, and only `fit` restores the step."""
    own(connector, *args, **options)
    if (checkpoint := vars(connector)["_loaded_checkpoint"]) and resuming.loggers_of(connector.trainer):
        note_step(connector.trainer.lightning_module, checkpoint.get("global_step"))


def _log(own: _Own, connector: Any, metrics: Any, step: int | None = None, **options: Any) -> None:
    """A logger cannot tell a step that the user chose from one that Lightning counted."""
    token = logger.counted_by_lightning.set(step is not None or "step" not in metrics)
    try:
        own(connector, metrics, step, **options)
    finally:
        logger.counted_by_lightning.reset(token)


def _read(own: _Own, path: Any, **options: Any) -> Any:
    """The first half of `load_from_checkpoint`."""
    if found := loading.find(path):
        checkpoint, entry = reading.read(*found, **options, builds_model=True)
        return checkpoint | {_SOURCE: entry}
    try:
        return own(path, **options)
    except FileNotFoundError as error:
        if isinstance(path, str | os.PathLike):
            error.add_note(
                "If Milepost has it, pass 'milepost://PROJECT/RUN@VERSION', as `milepost ls` shows"
            )
        raise


def _build(own: _Own, cls: Any, checkpoint: dict[str, Any], /, **options: Any) -> Any:
    """The second half, which has the caller's own values for hyperparameters."""
    if (entry := checkpoint.pop(_SOURCE, None)) is None:
        return own(cls, checkpoint, **options)
    if entry.kind == "record":
        hyperparameters.require_whole(checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY], options, entry)
    built = own(cls, checkpoint, **options)
    note_step(built, checkpoint.get("global_step"))
    return built
