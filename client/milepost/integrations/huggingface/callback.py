"""The callback: uploads, telemetry, and the start of an attempt."""

import logging
import signal
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from milepost import StepRecord, StopSignal
from milepost._integration import RunHandle, ranks
from milepost.errors import InvalidRequest
from milepost.integrations._arguments import numbers
from milepost.integrations._clipping import clipped_norm
from milepost.integrations.huggingface.uploads import Uploads, tag_best
from milepost.recorder import RemoteCheckpointRecorder
from milepost.run import ExperimentRun
from milepost_core.protocol.catalog import Entry

_log = logging.getLogger("milepost")


class MilepostCallback(TrainerCallback):
    """Uploads each checkpoint folder in the background, and sends what the Trainer logs.

    `train` returns once every checkpoint is stored. It leaves the run open.
    """

    _uploads: Uploads

    def __init__(self, run: ExperimentRun | RemoteCheckpointRecorder) -> None:
        if torch.__version__ < "2.6":
            _log.warning("milepost: with torch before 2.6 the Trainer can save, but refuses to resume")
        self.handle = RunHandle(run)
        self._recorder, self._run = self.handle.recorder, self.handle.run
        # The entry that `resume_path` has found, if any, and its step; until training begins.
        self.resuming: tuple[Entry | None, int] | None = None
        self._training = False
        self._stop: StopSignal | None = None

    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if args.world_size > 1 and getattr(args, "enable_jit_checkpoint", False) and self._stop is None:
            # The Trainer's own handler would have one rank save alone, and wait there for the others.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            self._stop = StopSignal(signal.SIGTERM)
        if ranks.rank() != 0:
            self.handle.follow()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """The model and the optimizer are loaded by now."""
        self.on_init_end(args, state, control)  # a callback that was added later has missed it
        if state.is_hyper_param_search:
            raise InvalidRequest(
                "MilepostCallback does not support hyperparameter_search: a run is one trial"
            )
        if self.resuming is not None:
            entry, step = self.resuming
            if state.global_step != step:
                raise InvalidRequest(
                    f"{self._run.name} goes on after step {step}, but training begins after step "
                    f"{state.global_step}; pass resume_from_checkpoint=resume_path(trainer)"
                )
            self.handle.go_on_from(entry)
            if ranks.rank() == 0:
                tag_best(self.handle, state.best_model_checkpoint)
            self.resuming = None
        output = Path(str(args.output_dir))
        self._uploads = Uploads(self.handle, output, state.global_step)
        self._training = True
        if ranks.rank() == 0:
            self._run.log_config({"training_args": args.to_dict()})  # type: ignore[no-untyped-call]

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, Any] | None = None,
        **_: Any,
    ) -> None:
        values = numbers(logs or {})
        if (norm := values.pop("grad_norm", None)) is not None:
            limit = args.max_grad_norm
            clipped = clipped_norm(norm, limit) if limit and limit > 0 else None
            self._run.log_step(StepRecord(state.global_step, norm, clipped, values.pop("loss", None)))
        self._run.log_metrics(state.global_step, values)

    def on_evaluate(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        metrics: dict[str, Any] | None = None,
        **_: Any,
    ) -> None:
        if self._training:  # each of several evaluation sets comes on its own
            step, uploads = state.global_step, self._uploads
            uploads.scores = {step: uploads.scores.get(step, {}) | numbers(metrics or {})}

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        cancelled, signalled = map(bool, ranks.world().add([self._run.cancelled, bool(self._stop)]))
        if cancelled or signalled:
            control.should_training_stop = True
            control.should_save = control.should_save or signalled or args.save_strategy != "no"

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._uploads.send(state.global_step, state.best_model_checkpoint)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """Every stop comes through here. By `on_train_end`, save_total_limit may have deleted the folder."""
        self._uploads.send_unannounced(state.global_step, state.best_model_checkpoint)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._training = False
        if state.global_step < state.max_steps:
            self.handle.note_stopping()
        self._uploads.send_unannounced(state.global_step, state.best_model_checkpoint)
        try:
            ranks.world().in_step(self._recorder.wait)
        finally:
            if self._stop is not None:
                self._stop.close()
                self._stop = None
