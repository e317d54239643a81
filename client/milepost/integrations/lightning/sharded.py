"""The strategies that bypass a CheckpointIO: their own methods to save and load are replaced."""

import os
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch

from milepost._integration import ranks
from milepost.entry import CheckpointEntry, reference
from milepost.errors import InvalidRequest
from milepost.integrations import _folders
from milepost.integrations.lightning import hyperparameters, reading
from milepost.integrations.lightning.checkpoints import PluginState, is_scratch
from milepost.integrations.lightning.packages import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from milepost.integrations.lightning.paths import details
from milepost.integrations.lightning.urls import absolute, if_local, is_elsewhere, name_of
from milepost.integrations.lightning.weights import is_fitting
from milepost.recorder import Description
from milepost_core.protocol.catalog import Entry

_NAME = "lightning.ckpt"


def take_over(strategy: object, plugin: PluginState) -> None:
    if "load_checkpoint" in vars(strategy):
        return
    if isinstance(strategy, ModelParallelStrategy):
        _AsRecords(strategy, plugin)
    elif isinstance(strategy, DeepSpeedStrategy | FSDPStrategy):
        _AsFiles(strategy, plugin)


class _Replacement:
    """Every rank calls both methods. A strategy that `gathers` the state on rank 0 saves by the plugin."""

    def __init__(self, strategy: Any, plugin: PluginState, gathers: bool) -> None:
        self._strategy, self._plugin, self._handle = strategy, plugin, plugin.handle
        self._own_save, self._own_load = strategy.save_checkpoint, strategy.load_checkpoint
        strategy.load_checkpoint = self.load_checkpoint
        if not gathers:
            strategy.save_checkpoint = self.save_checkpoint

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None
    ) -> None:
        if is_elsewhere(filepath, name := self._handle.run.name):
            raise InvalidRequest(
                f"this strategy can save only to the plugin's run, {name}, not to {filepath}"
            )
        if is_scratch(filepath):
            self._own_save(checkpoint, filepath, storage_options)
            return
        if storage_options is not None:
            raise InvalidRequest("MilepostCheckpointIO takes no storage_options")
        path = ranks.world().first(lambda: absolute(filepath))
        save = self._save(checkpoint, path, self._plugin.describe(checkpoint, filepath))
        if self._strategy.is_global_zero:
            self._plugin.saved(path, save)

    def load_checkpoint(self, checkpoint_path: str | Path, **options: Any) -> Any:
        path, world = os.fspath(checkpoint_path), ranks.world()
        self._plugin.loaded.pop(path, None)
        world.in_step(self._handle.recorder.wait)
        source = None if is_scratch(path) else world.first(lambda: self._plugin.source(path))
        if source is None:
            return self._own_load(checkpoint_path, **options)
        entry = self._plugin.loaded[path] = world.first(lambda: self._handle.find(source))
        return self._load(entry, is_fitting(self._strategy.lightning_module.trainer), options)

    def _save(
        self, checkpoint: dict[str, Any], path: str, description: Description
    ) -> Future[CheckpointEntry]:
        raise NotImplementedError

    def _load(self, entry: Entry, fitting: bool, options: dict[str, Any]) -> Any:
        raise NotImplementedError


class _AsRecords(_Replacement):
    """The record has the form of an unsharded Trainer's, so either can resume from the other."""

    def __init__(self, strategy: Any, plugin: PluginState) -> None:
        gathers = not vars(strategy)["_save_distributed_checkpoint"]
        super().__init__(strategy, plugin, gathers)
        if not gathers:
            strategy.optimizer_state = _optimizer_state

    def _save(
        self, checkpoint: dict[str, Any], path: str, description: Description
    ) -> Future[CheckpointEntry]:
        return self._handle.joint_save_later(self._plugin.storable(checkpoint), name_of(path), description)

    def _load(self, entry: Entry, fitting: bool, options: dict[str, Any]) -> Any:
        strategy, source = self._strategy, reference(entry)
        keys = ranks.world().in_step(lambda: self._handle.keys(source))
        own = {"state_dict": strategy.model, "optimizer_states": list(strategy.optimizers)}
        skipped = [] if fitting else ["optimizer_states"]
        template = {key: own.get(key) for key in keys if key not in skipped}
        self._handle.load(
            source, together=True, into=template, strict=strategy.lightning_module.strict_loading
        )
        return {key: value for key, value in template.items() if key not in own}


class _AsFiles(_Replacement):
    """Only the strategy can tell how its shards make up the tensors, so it writes and reads its own files."""

    def __init__(self, strategy: Any, plugin: PluginState) -> None:
        super().__init__(strategy, plugin, gathers=vars(strategy).get("_state_dict_type") == "full")

    def _save(
        self, checkpoint: dict[str, Any], path: str, description: Description
    ) -> Future[CheckpointEntry]:
        def write(folder: Path) -> None:
            self._own_save(checkpoint, folder / _NAME)

        return _folders.save(self._handle, write, if_local(os.path.dirname(path)), name_of(path), description)

    def _load(self, entry: Entry, fitting: bool, options: dict[str, Any]) -> Any:
        trainer = self._strategy.lightning_module.trainer
        parent = ranks.world().first(lambda: if_local(trainer.default_root_dir))

        def read(folder: Path) -> Any:
            return self._own_load(folder / _NAME, **options)

        def write(folder: Path) -> None:
            checkpoint, _ = reading.read(self._handle, reference(entry), "cpu", options.get("weights_only"))
            # The strategy may refuse to unpickle a module or a config, and has no use for them.
            torch.save(hyperparameters.without(checkpoint), folder / _NAME)

        if entry.kind != "folder" or not details(entry):
            return _folders.load_written(write, read, parent)
        return _folders.load(self._handle, entry, read, parent, fitting)


def _optimizer_state(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """The strategy's own would name the parameters, where every other numbers them."""
    return optimizer.state_dict()
