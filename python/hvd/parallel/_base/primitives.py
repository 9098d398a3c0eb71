"""The four differentiable steps between a value that a group shares and its members' parts.

All members compute the same loss, so each step's gradient is another of them:

    copy    identity     <->  reduce  sum over the members
    split   own columns  <->  gather  all members' columns
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from hvd import _collectives
from hvd._common import ops
from hvd.parallel._base.checks import collective
from hvd.torch._sharding import Group, Placement

Exchange = Callable[..., torch.Tensor]  # as `_exchange`; a layer's also checks that members agree

_whole_gradients = 0


def _exchange(grouped: Any, group: Group, tensor: torch.Tensor, **options: Any) -> torch.Tensor:
    result: torch.Tensor = collective(grouped, group, [tensor], **options)[0]
    return result


def copy(shared: torch.Tensor, group: Group) -> torch.Tensor:
    return _take_step(_Copy, shared, group) if shared.requires_grad else shared


def reduce(partial: torch.Tensor, group: Group, exchange: Exchange = _exchange) -> torch.Tensor:
    return _take_step(_Reduce, partial, group, exchange)


def split(shared: torch.Tensor, like: Placement) -> torch.Tensor:
    """This rank's part of the last dimension, which is shared out as `like`'s is."""
    return _take_step(_Split, shared, like)


def gather(part: torch.Tensor, like: Placement, exchange: Exchange = _exchange) -> torch.Tensor:
    """The inverse of `split`."""
    return _take_step(_Gather, part, like, exchange)


def takes_parts(node: Any) -> bool:
    """Whether this node of autograd's graph expects each member's part of a gradient."""
    return getattr(node, "_forward_cls", None) in (_Copy, _Split)


def joins_parts(node: Any) -> bool:
    """Whether it has made of the members' parts a value that all have."""
    return getattr(node, "_forward_cls", None) in (_Reduce, _Gather)


def whole_gradients() -> int:
    """How many gradients `copy` and `split` have made of the members' parts so far."""
    return _whole_gradients


def _count(whole: torch.Tensor) -> torch.Tensor:
    global _whole_gradients
    _whole_gradients += 1
    return whole


def joined(
    shard: torch.Tensor, placement: Placement, exchange: Exchange = _exchange
) -> torch.Tensor:
    """The full tensor, on every member: one allgather and one copy."""
    dim, shape = placement.dim, placement.shape
    # Only a change of shape, by which the engine checks that the other dimensions agree.
    rows = shard.reshape(shard.shape[dim], math.prod(shape[:dim] + shape[dim + 1 :]))
    gathered = exchange(_collectives.grouped_allgather, placement.group, rows)
    full = shard.new_empty(shape)
    lengths = [sum(map(len, share)) for share in placement.shares]
    for member, theirs in enumerate(gathered.split(lengths)):
        parts = placement.pieces(theirs.view(placement.shard_shape(member)), member)
        for target, part in zip(placement.views(full, member), parts, strict=True):
            target.copy_(part)
    return full


def _take_step(step: Any, tensor: torch.Tensor, how: Group | Placement, *args: Any) -> torch.Tensor:
    group = how if isinstance(how, Group) else how.group
    return step.apply(tensor, how, *args) if group.size > 1 else tensor


def _along_last(tensor: torch.Tensor, like: Placement) -> Placement:
    shape = (*tensor.shape[:-1], like.shape[like.dim])
    return Placement(shape, tensor.ndim - 1, like.shares, like.group)


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shared: torch.Tensor, group: Group) -> torch.Tensor:
        ctx.group = group
        return shared

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _count(reduce(grad, ctx.group)), None


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: torch.Tensor, group: Group, exchange: Exchange) -> torch.Tensor:
        ctx.group = group
        return exchange(_collectives.grouped_allreduce, group, partial, op=ops.Sum)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return copy(grad, ctx.group), None, None


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shared: torch.Tensor, like: Placement) -> torch.Tensor:
        ctx.like = like
        return _along_last(shared, like).take(shared)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _count(gather(grad, ctx.like)), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, like: Placement, exchange: Exchange) -> torch.Tensor:
        ctx.like = like
        return joined(part, _along_last(part, like), exchange)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return split(grad, ctx.like), None, None
