"""The callback that makes a step record of each optimizer step."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from milepost import StepRecord
from milepost.integrations._clipping import clipped_norm, total_norm
from milepost.integrations.lightning.packages import (
    Callback,
    DeepSpeedStrategy,
    FSDPStrategy,
    LightningModule,
    ModelParallelStrategy,
    Trainer,
)
from milepost.run import ExperimentRun


class Steps(Callback):
    """It only reads, so training is the same with it as without."""

    def __init__(self, run: ExperimentRun) -> None:
        self.run = run
        self._losses: list[torch.Tensor] = []
        self._norms: dict[int, torch.Tensor] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._losses, self._norms = [], {}

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        step = trainer.global_step + 1
        if not _takes_part(trainer) or step in self._norms:  # LBFGS comes here many times in a step
            return
        self._norms[step] = _norm(trainer, optimizer)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        if scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False):
            # A fused optimizer unscales for itself, later. get_scale() would wait for the device.
            self._norms[step] /= scaler.scale(torch.ones_like(self._norms[step]))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not _takes_part(trainer):
            return
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        if isinstance(loss, torch.Tensor):
            # Lightning has divided it by the number of batches in a step.
            self._losses.append(loss.detach().float().mean() * trainer.accumulate_grad_batches)
        if self._norms and isinstance(trainer.strategy, DeepSpeedStrategy):
            # It keeps the gradients to itself, and knows their norm once it has stepped.
            norm = trainer.strategy.deepspeed_engine.get_global_grad_norm()
            self._norms = {} if norm is None else dict.fromkeys(self._norms, torch.as_tensor(norm))
        if self._norms:
            loss = torch.stack(self._losses).mean() if self._losses else None
            for step, norm in self._norms.items():
                self.run.log_step(StepRecord(step, norm, _clipped(trainer, pl_module, norm), loss))
            self._losses, self._norms = [], {}


def _takes_part(trainer: Trainer) -> bool:
    """The norm of sharded gradients needs every rank, though only rank 0's records are kept."""
    return trainer.is_global_zero or isinstance(trainer.strategy, FSDPStrategy | ModelParallelStrategy)


def _norm(trainer: Trainer, optimizer: torch.optim.Optimizer) -> torch.Tensor:
    gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    gradients = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    strategy, size = trainer.strategy, trainer.world_size
    if not isinstance(strategy, FSDPStrategy | ModelParallelStrategy):
        return total_norm(gradients)
    # FSDP's first version gives its shards as plain tensors.
    is_flat = isinstance(strategy, FSDPStrategy) and strategy.sharding_strategy.name != "NO_SHARD"
    plain_shards = (
        torch.distributed.get_world_size(getattr(strategy.model, "process_group", None)) if is_flat else 1
    )
    squares = torch.zeros((), device=strategy.root_device)
    for gradient in gradients:
        own, shards = _local(gradient, plain_shards)
        squares += (
            torch.linalg.vector_norm(own, dtype=torch.promote_types(own.dtype, squares.dtype)) ** 2
            * shards
            / size
        )
    torch.distributed.all_reduce(squares)
    return squares.sqrt()


def _local(gradient: Any, plain_shards: int) -> tuple[torch.Tensor, int]:
    """This rank's shard, and how many different ones there are."""
    if not hasattr(gradient, "placements"):
        return gradient, plain_shards
    if any(each.is_partial() for each in gradient.placements):
        return gradient.full_tensor(), 1
    sizes = zip(gradient.placements, gradient.device_mesh.shape, strict=True)
    return gradient.to_local(), math.prod(size for each, size in sizes if not each.is_replicate())


def _clipped(trainer: Trainer, module: LightningModule, norm: torch.Tensor) -> torch.Tensor | None:
    limit = trainer.gradient_clip_val
    custom = (
        type(module).configure_gradient_clipping.__qualname__ != "LightningModule.configure_gradient_clipping"
    )
    if not module.automatic_optimization or not (limit or custom):
        return None
    if limit and not custom and trainer.gradient_clip_algorithm != "value":
        return clipped_norm(norm, limit)
    if isinstance(trainer.strategy, DeepSpeedStrategy):
        return None
    return _norm(trainer, trainer.optimizers[0])  # the gradients stay until the next batch
