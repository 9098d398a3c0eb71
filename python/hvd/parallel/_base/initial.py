"""A shard's first values, which do not depend on how the full tensor is split."""

import math
from collections.abc import Callable
from typing import Any

import torch

from hvd._common import explain
from hvd.parallel._base.shares import copy_common, may_meet
from hvd.torch._sharding import Placement

Draw = Callable[[torch.Tensor, torch.Generator], object]

# Elements drawn from one generator. It fixes what a seed gives, so it must never change.
_BLOCK = 1 << 16


@torch.no_grad()
def fill_random(shard: torch.Tensor, placement: Placement, draw: Draw) -> None:
    """Fill `shard` from a random full tensor that is never held whole.

    Each block of the full tensor has a seed of its own, so a rank draws only the blocks that it
    has a part in. One number is taken from torch's generator, whatever the split.
    """
    seed = int(torch.randint(1 << 31, (), device="cpu"))
    if shard.is_meta:
        return
    length, rows = placement.shape[placement.dim], shard.movedim(placement.dim, 0)
    per_block = max(1, _BLOCK // math.prod(rows.shape[1:]))
    targets = rows.split([len(part) for part in placement.ranges])
    for target, part in zip(targets, placement.ranges, strict=True):
        for number in range(part.start // per_block, -(-part.stop // per_block)):
            held = range(number * per_block, min((number + 1) * per_block, length))
            if may_meet(part, held):
                block = torch.empty(len(held), *rows.shape[1:], dtype=torch.float32, device="cpu")
                draw(block, torch.Generator().manual_seed(seed + number))
                copy_common(target, part, block, held)


def fill_xavier(shard: torch.Tensor, placement: Placement) -> None:
    bound = math.sqrt(6 / sum(placement.shape))
    fill_random(shard, placement, lambda block, rng: block.uniform_(-bound, bound, generator=rng))


@torch.no_grad()
def fill_given(
    operation: str, what: str, shard: torch.Tensor, placement: Placement | None, given: Any
) -> None:
    """Fill `shard` from the full tensor, or from an initialiser, which is handed one to fill."""
    shape = tuple(shard.shape if placement is None else placement.shape)
    if callable(given):
        blank = torch.zeros(shape, dtype=shard.dtype, device="meta" if shard.is_meta else "cpu")
        result = given(blank)
        given = result if hasattr(result, "shape") else blank
    full = matrix_like(operation, what, given, shape, shard.is_meta)
    if placement is None:
        shard.copy_(full)
    else:
        for target, source in zip(placement.pieces(shard), placement.views(full), strict=True):
            target.copy_(source)


def matrix_like(
    operation: str, what: str, value: Any, shape: tuple[int, ...], meta: bool = False
) -> torch.Tensor:
    """`value`, a tensor or an array, as a tensor that is known to have this shape."""
    if not hasattr(value, "shape"):
        problem = f"{what} is a {type(value).__qualname__}. Pass a tensor of shape {shape}."
        raise TypeError(explain(operation, problem))
    if tuple(value.shape) != shape:
        problem = f"{what} has shape {tuple(value.shape)}. Pass a tensor of shape {shape}."
        raise ValueError(explain(operation, problem))
    tensor = value.detach() if isinstance(value, torch.Tensor) else torch.as_tensor(value)
    if tensor.layout is not torch.strided:
        raise TypeError(explain(operation, f"{what} is {tensor.layout}. Pass a dense tensor."))
    if tensor.is_meta and not meta:
        raise ValueError(explain(operation, f"{what} is on the meta device. Pass real values."))
    return tensor
