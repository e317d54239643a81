"""The callback that makes a step record of each optimizer step."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from milepost import StepRecord
from milepost.integrations._clipping import clipped_norm, total_norm
from milepost.run import ExperimentRun


class Steps(Callback):
    """It only reads, so training is the same with it as without."""

    def __init__(self, run: ExperimentRun) -> None:
        self._run = run
        self._losses: list[torch.Tensor] = []
        self._norms: dict[int, torch.Tensor] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._losses, self._norms = [], {}

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        step = trainer.global_step + 1
        if not trainer.is_global_zero or step in self._norms:  # LBFGS comes here many times in a step
            return
        self._norms[step] = _norm(optimizer)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        if scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False):
            # A fused optimizer unscales for itself, later. get_scale() would wait for the device.
            self._norms[step] /= scaler.scale(torch.ones_like(self._norms[step]))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not trainer.is_global_zero:
            return
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        if isinstance(loss, torch.Tensor):
            # Lightning has divided it by the number of batches in a step.
            self._losses.append(loss.detach().float().mean() * trainer.accumulate_grad_batches)
        if self._norms:
            loss = torch.stack(self._losses).mean() if self._losses else None
            for step, norm in self._norms.items():
                self._run.log_step(StepRecord(step, norm, _clipped(trainer, pl_module, norm), loss))
            self._losses, self._norms = [], {}


def _norm(optimizer: torch.optim.Optimizer) -> torch.Tensor:
    gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    return total_norm([g.coalesce().values() if g.is_sparse else g for g in gradients])


def _clipped(trainer: Trainer, module: LightningModule, norm: torch.Tensor) -> torch.Tensor | None:
    limit, custom = trainer.gradient_clip_val, is_overridden("configure_gradient_clipping", module)
    if not module.automatic_optimization or not (limit or custom):
        return None
    if limit and not custom and trainer.gradient_clip_algorithm != "value":
        return clipped_norm(norm, limit)
    return _norm(trainer.optimizers[0])  # the gradients stay until the next batch
