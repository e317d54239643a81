"""The callback that ties a Trainer to the run's timeline. A Trainer with the plugin or the logger gets it."""

import functools
import itertools
import os
from typing import Any

from milepost._integration import RunHandle, ranks
from milepost.errors import Conflict, InvalidRequest
from milepost.integrations.lightning import claims, reading
from milepost.integrations.lightning.checkpoints import PluginState
from milepost.integrations.lightning.logger import MilepostLogger
from milepost.integrations.lightning.packages import Callback, LightningModule, ModelCheckpoint, Trainer
from milepost.integrations.lightning.paths import Paths, details, moved
from milepost.integrations.lightning.runs import note_outcome
from milepost.integrations.lightning.urls import absolute, is_elsewhere
from milepost.integrations.lightning.weights import is_fitting, note_step


def callbacks(trainer: Trainer) -> list[Callback]:
    """Lightning sets some of a Trainer's attributes from outside, where a type checker does not see them."""
    found: list[Callback] = vars(trainer)["callbacks"]
    return found


def savers(trainer: Trainer) -> list[ModelCheckpoint]:
    return [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]


class Hooks(Callback):
    def __init__(self, handle: RunHandle, plugin: PluginState | None) -> None:
        self._handle, self._run, self._plugin = handle, handle.run, plugin
        # What `resume_path` has answered in this process, until training starts.
        self.resuming = False
        self.path: str | None = None
        self.healthy = False

    def look(self, together: bool) -> str | None:
        origin = self._handle.agreed_origin if together else self._handle.origin
        needs = "a Lightning checkpoint of more than the weights. To start anew, pass no ckpt_path"
        entry = origin(
            self.healthy, functools.partial(reading.is_lightnings, self._handle, whole=True), needs
        )
        return reading.url(entry) if entry else None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Each rank looked before there was a process group, and before the others had sent their spools."""
        if not trainer.is_global_zero:  # a rank that was spawned has only now learnt which it is
            self._handle.follow()
        note_outcome(self._run, None)
        _free_config_name(trainer)
        if self._plugin is None or (world := ranks.world()).size == 1:
            return
        picked, self._plugin.picked = self._plugin.picked, None
        if (first := world.first(lambda: picked)) and picked:
            self._plugin.agreed[picked] = first
        if not self.resuming:
            return
        agreed = self.look(together=True)
        if world.add([(self.path is None) != (agreed is None)])[0]:
            raise Conflict("the run's first checkpoint arrived while the ranks were looking; start again")
        if self.path and agreed:
            self._plugin.agreed[self.path] = agreed

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """ModelCheckpoint forgets its top k when its folder has changed, so move them to the new one."""
        if self._plugin is None or (entry := self._plugin.loaded.get(str(trainer.ckpt_path))) is None:
            return
        if not details(entry):  # it was pushed, and its top k are files that the run does not have
            return
        moves = list(details(entry).get("moves", []))
        for saver in savers(trainer):
            state = checkpoint.get("callbacks", {}).get(saver.state_key, {})
            old, new = state.get("dirpath"), saver.dirpath
            if old and new and old != new:
                state |= _relocated(state, str(old), str(new))
                moves.append([absolute(old), absolute(new)])
        # An older checkpoint, loaded to be tested, knows of fewer moves than the job has made.
        if is_fitting(trainer) or len(moves) > len(self._plugin.paths.moves):
            self._plugin.paths.moves = moves

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The first hook after everything is restored, and one that `test` never calls."""
        note_step(pl_module, None)
        if (plugin := self._plugin) is None or vars(trainer)["fast_dev_run"] or not plugin.handle.writable:
            return
        loaded = plugin.loaded.pop(str(trainer.ckpt_path), None)
        if self.resuming and self.path and trainer.ckpt_path is None:
            raise InvalidRequest(
                f"{self._run.name} goes on from {self.path}, but fit begins anew; "
                "pass ckpt_path=resume_path(trainer)"
            )
        if loaded or (self.resuming and self.path is None):
            plugin.handle.go_on_from(loaded)
        self.resuming = False
        if trainer.is_global_zero:
            plugin.paths.survey()
        for saver in savers(trainer):
            # There is no file to link to, and a second save of the same tensors stores none of them.
            saver.save_last = saver.save_last and True
            if is_elsewhere(saver.dirpath, self._run.name):
                continue
            # It asks the disk whether a name is free, and would write a worse model over a better one.
            vars(saver)["file_exists"] = functools.partial(_exists, plugin.paths)

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._plugin is not None:
            self._plugin.scores.begin_batch(trainer.callback_metrics)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._plugin is not None:
            self._plugin.scores.step = trainer.global_step
            if trainer.received_sigterm:
                self._plugin.handle.note_stopping()
        if trainer.strategy.reduce_boolean_decision(self._run.cancelled, all=False):
            trainer.should_stop = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        note_step(pl_module, trainer.global_step)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        note_outcome(self._run, exception)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Only after success. The plugin cannot tell that from failure, if `fit` is in an `except` block."""
        if self._plugin is None:
            return
        self._plugin.settle()
        if is_fitting(trainer):
            trainer.strategy.barrier()  # any rank may load what rank 0 has saved, as soon as `fit` returns
            for saver in savers(trainer):
                for path in filter(
                    None, [*saver.best_k_models, saver.best_model_path, saver.last_model_path]
                ):
                    claims.claim(self._plugin.paths, path)


def _free_config_name(trainer: Trainer) -> None:
    """LightningCLI stops if its config is there already. Lightning's loggers give each start a new folder."""
    if not isinstance(logger := trainer.logger, MilepostLogger):
        return
    for callback in callbacks(trainer):
        is_config = any(cls.__name__ == "SaveConfigCallback" for cls in type(callback).__mro__)
        if is_config and not (options := vars(callback))["overwrite"] and not options["already_saved"]:
            stem, suffix = os.path.splitext(first := options["config_filename"])
            names = itertools.chain([first], (f"{stem}-v{number}{suffix}" for number in itertools.count(1)))
            free = (name for name in names if not os.path.exists(os.path.join(logger.save_dir, name)))
            options["config_filename"] = next(free)


def _exists(paths: Paths, filepath: str, trainer: Trainer) -> bool:
    return trainer.strategy.reduce_boolean_decision(absolute(filepath) in paths.taken, all=False)


def _relocated(state: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    return {
        "dirpath": new,
        "best_k_models": {moved(path, old, new): score for path, score in state["best_k_models"].items()},
        **{key: moved(path, old, new) for key, path in state.items() if key.endswith("_model_path")},
    }
