"""Clipping by the norm of the whole model's gradient."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from hvd import _collectives
from hvd._common import explain
from hvd.parallel._base.checks import collective
from hvd.torch._optimizer import wide_norm
from hvd.torch._patches import replace_everywhere
from hvd.torch._sharding import Group, Placement, placement_of, placements_of


@torch.no_grad()
def clip(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float,
    error_if_nonfinite: bool,
) -> torch.Tensor:
    params = _listed(parameters)
    # A group takes part by its parameters, since only some members may have a gradient.
    grads = [param.new_empty(0) if param.grad is None else param.grad for param in params]
    placements = list(map(placement_of, params))
    total = _total_norm("clip_grad_norm_", grads, placements, norm_type, error_if_nonfinite)
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for grad in grads:
        grad.mul_(factor.to(grad.device))
    return total


@functools.cache
def guard_clipping() -> None:
    """Have torch's own functions give the plain model's norm, when they are passed a shard."""
    torch_clip = torch.nn.utils.clip_grad_norm_
    torch_norm: Any = getattr(torch.nn.utils, "get_total_norm", None)  # since torch 2.6

    @functools.wraps(torch_clip)
    def either_clip(
        parameters: Any,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> torch.Tensor:
        params = _listed(parameters)
        if any(map(placement_of, params)):
            return clip(params, max_norm, norm_type, error_if_nonfinite)
        return torch_clip(params or parameters, max_norm, norm_type, error_if_nonfinite, foreach)

    @functools.wraps(torch_norm)
    def either_norm(
        tensors: Any,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> Any:
        listed = _listed(tensors)
        placements = placements_of(listed)
        if any(placements):
            return _total_norm("get_total_norm", listed, placements, norm_type, error_if_nonfinite)
        return torch_norm(listed, norm_type, error_if_nonfinite, foreach)

    replace_everywhere(
        {torch_clip: either_clip} | ({torch_norm: either_norm} if torch_norm else {})
    )


def _listed(tensors: torch.Tensor | Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


@torch.no_grad()
def _total_norm(
    operation: str,
    tensors: Sequence[torch.Tensor],
    placements: Sequence[Placement | None],
    norm_type: float,
    error_if_nonfinite: bool,
) -> torch.Tensor:
    order = float(norm_type)
    if not order > 0:
        problem = f"norm_type is {norm_type}. Pass a positive number, or inf."
        raise ValueError(explain(operation, problem))
    if not tensors:
        return torch.tensor(0.0)
    wide = any(tensor.dtype in (torch.float64, torch.complex128) for tensor in tensors)
    zero = torch.zeros((), dtype=torch.float64 if wide else torch.float32, device=tensors[0].device)
    norms: dict[Group | None, list[torch.Tensor]] = {}
    for tensor, placement in zip(tensors, placements, strict=True):
        group = placement.group if placement else None
        norms.setdefault(group, []).append(wide_norm(tensor, order).to(zero))
    parts = []
    for group, listed in norms.items():
        own = wide_norm(torch.stack(listed), order)[None]
        parts.append(own if group is None else collective(_collectives.allgather, group, own))
    total = wide_norm(torch.cat(parts), order)
    if error_if_nonfinite and not math.isfinite(total):
        problem = f"the norm is non-finite ({total}). To clip anyway, drop error_if_nonfinite."
        raise RuntimeError(explain(operation, problem))
    return total
