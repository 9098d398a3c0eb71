"""Among which ranks each of an optimizer's gradients is reduced."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hvd._common import ops
from hvd._process_set import ProcessSet
from hvd.torch._placement import placement_of, replicas_of


class Route(NamedTuple):
    process_set: ProcessSet
    scale: float  # applied to the result


def routes(params: Sequence[torch.Tensor], op: int, everyone: ProcessSet) -> dict[int, Route]:
    """By id, the route of each parameter that another rank holds too.

    A shard goes among its replicas, and a whole parameter among all ranks. The members of a group
    share one batch, which a Sum must count once.
    """
    sets = {id(param): replicas_of(param, everyone) for param in params}
    sizes = {key: len(ranks.ranks or ()) if ranks else 1 for key, ranks in sets.items()}
    batches = min(sizes.values(), default=1)
    is_sum = op == ops.Sum and any(map(placement_of, params))
    return {
        key: Route(ranks, batches / sizes[key] if is_sum else 1.0)
        for key, ranks in sets.items()
        if ranks is not None
    }
