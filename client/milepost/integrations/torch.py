"""Step records for a PyTorch training loop."""

from typing import Any, SupportsFloat, SupportsIndex

import torch

from milepost import StepRecord
from milepost.integrations._clipping import clipped_norm, total_norm

__all__ = ["clip_gradients"]


def clip_gradients(
    optimizer: torch.optim.Optimizer,
    max_norm: float | None,
    *,
    step: SupportsIndex,
    loss: SupportsFloat | None = None,
    scaler: torch.amp.GradScaler | None = None,
) -> StepRecord:
    """Clip the optimizer's gradients to an L2 norm (with None, only measure them), and describe the step.

    Call it once per optimizer step: after the last backward pass, and before `optimizer.step()` or
    `scaler.step(optimizer)`. It unscales the gradients first. It does not wait for the device.
    """
    if scaler is not None:
        _unscale(scaler, optimizer)
    parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    if max_norm is None:
        norm: Any = total_norm([parameter.grad for parameter in parameters])
    else:
        norm = torch.nn.utils.clip_grad_norm_(parameters, max_norm)
    if hasattr(norm, "full_tensor"):  # the norm of sharded gradients is itself distributed
        norm = norm.full_tensor()
    return StepRecord(step, norm, None if max_norm is None else clipped_norm(norm, max_norm), loss)


def _unscale(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> None:
    try:
        scaler.unscale_(optimizer)
    except RuntimeError as error:
        if "already been called" not in str(error):  # the caller has done it; there is no public way to ask
            raise
