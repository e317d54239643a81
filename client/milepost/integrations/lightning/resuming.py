"""Tying a Trainer to its run, and finding the checkpoint that it should start from."""

import os
from collections.abc import Iterator

from milepost.errors import InvalidRequest
from milepost.integrations.lightning import reading, sharded
from milepost.integrations.lightning.checkpoints import HPC, MilepostCheckpointIO, PluginState
from milepost.integrations.lightning.hooks import Hooks, callbacks, savers
from milepost.integrations.lightning.logger import MilepostLogger
from milepost.integrations.lightning.packages import OnExceptionCheckpoint, SLURMEnvironment, Trainer
from milepost.integrations.lightning.steps import Steps
from milepost.integrations.lightning.urls import is_elsewhere
from milepost.integrations.lightning.weights import is_fitting
from milepost_core.protocol.catalog import Entry


def resume_path(trainer: Trainer, *, healthy: bool = False) -> str | None:
    """The `ckpt_path` for `trainer.fit`: the newest whole checkpoint, else the fork's parent.

        trainer.fit(model, ckpt_path=resume_path(trainer))

    Returns None only when the run has no checkpoint at all. The attempt starts once `fit` has loaded it.
    With `healthy`, it goes back to the last healthy checkpoint.

    Raises:
        InvalidRequest: The trainer has no `MilepostCheckpointIO`, or saves only to another run.
        DeserializeError: The run has checkpoints, but none that training can go on from.
    """
    if (plugin := plugin_of(trainer)) is None or (hooks := attach(trainer)) is None:
        raise InvalidRequest("resume_path needs Trainer(plugins=[MilepostCheckpointIO(run)])")
    name, folders = plugin.handle.run.name, [each.dirpath for each in savers(trainer)]
    if folders and all(is_elsewhere(folder, name) for folder in folders):
        raise InvalidRequest(
            f"the checkpoints go to {folders[0]}, and resuming looks in {name}. "
            "Give the dirpath and the plugin the same run, or pass a file's URL as ckpt_path"
        )
    hooks.resuming, hooks.healthy = True, healthy
    hooks.path = hooks.look(together=False)
    return hooks.path


def plugin_of(trainer: Trainer) -> PluginState | None:
    io = trainer.strategy.checkpoint_io
    io = getattr(io, "checkpoint_io", io)  # such as AsyncCheckpointIO's
    return io.state if isinstance(io, MilepostCheckpointIO) else None


def loggers_of(trainer: Trainer) -> list[MilepostLogger]:
    return [each for each in trainer.loggers if isinstance(each, MilepostLogger)]


def attach(trainer: Trainer) -> Hooks | None:
    """Add the callbacks that the plugin and the loggers need, if the Trainer has any of those."""
    plugin, loggers, added = plugin_of(trainer), loggers_of(trainer), callbacks(trainer)
    if plugin is None and not loggers:
        return None
    handle = plugin.handle if plugin else loggers[0].handle
    if loggers and all(each.experiment is not handle.run for each in loggers):
        raise InvalidRequest(
            "give MilepostLogger and MilepostCheckpointIO the same ExperimentRun object, or both its name"
        )
    if plugin is not None:
        sharded.take_over(trainer.strategy, plugin)
    if (hooks := next((each for each in added if isinstance(each, Hooks)), None)) is None:
        added.insert(0, hooks := Hooks(handle, plugin))
    for logger in loggers:
        logger.trainer = trainer
        if not any(isinstance(each, Steps) and each.run is logger.experiment for each in added):
            added.insert(0, Steps(logger.experiment))  # a step is logged before it is saved
    if not trainer.is_global_zero:
        handle.follow()
    return hooks


def resolve(trainer: Trainer, plugin: PluginState, given: object) -> str | None:
    """What the run has for a `ckpt_path` of "last", "best", "hpc" or None. Otherwise Lightning decides."""
    fitting = is_fitting(trainer)
    if given is None and fitting:
        given = _implied(trainer, plugin)
    if given not in ("last", "best", "hpc"):
        return None
    if given == "last" and fitting:
        return resume_path(trainer)
    plugin.handle.catch_up()
    for entry in _candidates(trainer, plugin, given):
        if reading.is_lightnings(plugin.handle, entry, whole=fitting and given != "best"):
            plugin.picked = reading.url(entry)
            return plugin.picked
    return None


def _implied(trainer: Trainer, plugin: PluginState) -> str | None:
    """In two cases, Lightning resumes without being asked."""
    rescues = [each for each in callbacks(trainer) if isinstance(each, OnExceptionCheckpoint)]
    if not rescues and not SLURMEnvironment.detect():
        return None
    plugin.handle.catch_up()
    if SLURMEnvironment.detect() and any(_candidates(trainer, plugin, "hpc")):
        return "hpc"
    saves_last = any(saver.save_last for saver in savers(trainer))
    return "last" if any(saves_last or plugin.paths.find(each.ckpt_path) for each in rescues) else None


def _candidates(trainer: Trainer, plugin: PluginState, keyword: object) -> Iterator[Entry]:
    """The entries that a keyword may mean, in order of preference."""
    newest = plugin.handle.history(None)
    if keyword == "last":
        yield from newest
    elif keyword == "hpc":
        yield from (entry for entry in newest if os.path.basename(entry.name or "").startswith(HPC))
    elif (saver := next(iter(savers(trainer)), None)) and not saver.best_model_path:
        # It has saved nothing in this process, so rank as it would have: the first of equals, and no NaN.
        if (metric := saver.monitor) is None:
            yield from newest
            return
        sign = 1 if saver.mode == "min" else -1
        scored = [(sign * float(each.metrics.get(metric, "nan")), each) for each in reversed(list(newest))]
        ranked = sorted((pair for pair in scored if pair[0] == pair[0]), key=lambda pair: pair[0])
        yield from (entry for _, entry in ranked)
