"""Clipping by the norm of the whole model's gradient."""

from collections.abc import Iterable

import torch

from hvd.parallel._base import clipping


def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> torch.Tensor:
    """torch's `clip_grad_norm_`, counting every shard and each whole parameter once.

    All members of a group call it, and get the same norm, for one small allgather. When they are
    passed a shard, torch's own `clip_grad_norm_` and `get_total_norm` do the same, and break a
    compiled graph.
    """
    return clipping.clip(parameters, max_norm, norm_type, error_if_nonfinite)
