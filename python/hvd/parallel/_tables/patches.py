"""Where torch's usual calls are made to reach tables, which have no parameters for them to find.

torch offers no hook in any of them. They are wrapped once a program has a table.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from hvd.parallel._tables import scaling
from hvd.parallel._tables.shard import TableShard


@functools.cache
def install() -> None:
    scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    _wrap(scaler, "scale", scaling.scale)
    _wrap(scaler, "_unscale_grads_", scaling.unscale)
    _wrap(nn.Module, "requires_grad_", _requires_grad)
    _wrap(nn.Module, "zero_grad", _zero_grad)


def _wrap(owner: type, name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, method)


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
