"""Clipping by the norm of the whole model's gradient."""

import math
from collections.abc import Iterable

import torch

from hvd import _collectives
from hvd._common import explain
from hvd.parallel._base import collective
from hvd.torch._sharding import Group, placement_of


@torch.no_grad()
def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> torch.Tensor:
    """torch's `clip_grad_norm_`, counting every shard and each whole parameter once.

    All members of a group call it, and get the same norm, for one small allgather.
    """
    params = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    order = float(norm_type)
    if not order > 0:
        problem = f"norm_type is {norm_type}. Pass a positive number, or inf."
        raise ValueError(explain("clip_grad_norm_", problem))
    if not params:
        return torch.tensor(0.0)
    wide = any(param.dtype in (torch.float64, torch.complex128) for param in params)
    zero = torch.zeros((), dtype=torch.float64 if wide else torch.float32, device=params[0].device)
    # A group takes part by its parameters, since only some members may have a gradient.
    norms: dict[Group | None, list[torch.Tensor]] = {}
    for param in params:
        placement = placement_of(param)
        listed = norms.setdefault(placement.group if placement else None, [zero])
        if param.grad is not None:
            listed.append(_norm(param.grad, order).to(zero))
    parts = []
    for group, listed in norms.items():
        own = _norm(torch.stack(listed), order)[None]
        parts.append(own if group is None else collective(_collectives.allgather, group, own))
    total = _norm(torch.cat(parts), order)
    if error_if_nonfinite and not math.isfinite(total):
        problem = f"the norm is non-finite ({total}). To clip anyway, drop error_if_nonfinite."
        raise RuntimeError(explain("clip_grad_norm_", problem))
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for param in params:
        if param.grad is not None:
            param.grad.mul_(factor.to(param.device))
    return total


def _norm(tensor: torch.Tensor, order: float) -> torch.Tensor:
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    if not values.numel():
        return torch.zeros(())
    dtype = torch.promote_types(values.dtype, torch.float32)
    norm: torch.Tensor = torch.linalg.vector_norm(values, order, dtype=dtype)
    return norm
