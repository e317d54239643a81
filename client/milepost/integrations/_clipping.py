"""The norms that a step record reports."""

from typing import TypeVar

import torch

_Norm = TypeVar("_Norm", float, torch.Tensor)


def total_norm(gradients: list[torch.Tensor]) -> torch.Tensor:
    if hasattr(torch.nn.utils, "get_total_norm"):  # from torch 2.6
        return torch.nn.utils.get_total_norm(gradients)
    norms = [torch.linalg.vector_norm(each).to(gradients[0].device) for each in gradients]
    total: torch.Tensor = torch.linalg.vector_norm(torch.stack(norms)) if norms else torch.tensor(0.0)
    return total


def clipped_norm(norm: _Norm, limit: float) -> _Norm:
    """What clipping aims at, for a number or a tensor. A norm that is not finite gives the limit.

    The gradients' new norm differs from it by rounding alone, which is not worth a second pass and would
    fail the check against a cap.
    """
    if not isinstance(norm, torch.Tensor):
        return min(limit, norm)  # in this order, for NaN
    wide = torch.float32 if norm.device.type == "mps" else torch.float64  # to hold the limit exactly
    return norm.to(wide).nan_to_num(nan=limit).clamp(max=limit)
