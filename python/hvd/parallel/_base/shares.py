"""How the indices of one dimension are shared out among the members of a group."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch

from hvd._common import share_start

Shares = tuple[tuple[range, ...], ...]


def div_shares(parts: Sequence[int], members: int, blocks: int | None = None) -> Shares:
    """Each member's run of each of the consecutive `parts`. The first members take the remainder.

    With `blocks`, each part consists of so many equal blocks, which are not cut.
    """
    by_part = []
    for start, length in zip(accumulate(parts, initial=0), parts, strict=False):
        unit = length // blocks if blocks else 1
        bounds = [
            start + unit * share_start(length // unit, members, i) for i in range(members + 1)
        ]
        by_part.append([range(low, high) for low, high in pairwise(bounds)])
    return tuple(zip(*by_part, strict=True))


def mod_shares(length: int, members: int) -> Shares:
    return tuple((range(min(i, length), length, members),) for i in range(members))


def may_meet(a: range, b: range) -> bool:
    """False only if the ranges have no index in common."""
    if not a or not b or a[-1] < b[0] or b[-1] < a[0]:
        return False
    return (a.start - b.start) % math.gcd(a.step, b.step) == 0


def indices(part: range) -> torch.Tensor:
    return torch.arange(len(part), device="cpu") * part.step + part.start


def locate(ids: torch.Tensor, part: range) -> tuple[torch.Tensor, torch.Tensor]:
    """Which of `ids` lie in `part`, as a mask, and their positions there."""
    distance = ids - part.start
    inside = (distance >= 0) & (ids < part.stop) & (distance % part.step == 0)
    return inside, distance[inside] // part.step


def copy_common(target: torch.Tensor, wanted: range, source: torch.Tensor, held: range) -> None:
    """Copy the rows that both have, of a `target` with rows `wanted` and a `source` with `held`."""
    inside, rows = locate(indices(held), wanted)
    target[rows.to(target.device)] = source[inside].to(target)
