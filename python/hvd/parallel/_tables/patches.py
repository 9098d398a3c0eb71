"""Where torch's usual calls are made to reach tables, which have no parameters for them to find.

torch offers no hook in any of them. They are wrapped once a program has a table.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from hvd.parallel._tables import scaling
from hvd.parallel._tables.shard import TableShard
from hvd.torch._patches import GradScaler, wrap


@functools.cache
def install() -> None:
    wrap(GradScaler, "scale", scaling.scale)
    wrap(GradScaler, "_unscale_grads_", scaling.unscale)
    wrap(nn.Module, "requires_grad_", _requires_grad)
    wrap(nn.Module, "zero_grad", _zero_grad)


def _requires_grad(
    original: Callable[..., nn.Module], model: nn.Module, requires_grad: bool = True
) -> nn.Module:
    for shard in _shards_in(model):
        shard.frozen = not requires_grad
    return original(model, requires_grad)


def _zero_grad(original: Callable[..., None], model: nn.Module, *args: Any, **kwargs: Any) -> None:
    for shard in _shards_in(model):
        shard.discard()
    original(model, *args, **kwargs)


def _shards_in(model: nn.Module) -> Iterator[TableShard]:
    return (module for module in model.modules() if isinstance(module, TableShard))
