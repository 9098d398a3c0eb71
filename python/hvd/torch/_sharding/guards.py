"""Functions of torch and of its neighbours that would take a shard for the whole, made to know it.

They change once a process holds a shard, and do to any other tensor what they did before.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import init
from torch.nn.utils import parametrizations, prune

from hvd._common import explain
from hvd.torch import _patches
from hvd.torch._placement import placement_of
from hvd.torch._sharding.data_parallel import guard_data_parallel
from hvd.torch._sharding.optimizers import guard_optimizers
from hvd.torch._sharding.tensors import (
    MARK,
    Shard,
    ShardParameter,
    filling_the_whole,
    new_parameter,
)


@functools.cache
def guard_shards() -> None:
    _patches.install()  # so that torch.compile leaves the collectives alone
    _patches.count_as_plain(Shard, ShardParameter)
    _patches.wrap(torch.nn.Parameter, "__new__", new_parameter)
    guard_optimizers()
    guard_data_parallel()
    _patches.replace_everywhere(_initialisers() | _rewriters() | _writers())


def _initialisers() -> dict[Any, Any]:
    """Those of nn.init that do more than to draw each element by a method of the tensor."""
    fans = init._calculate_fan_in_and_fan_out

    def full_fans(tensor: Tensor) -> Any:
        placement = placement_of(tensor)
        return fans(torch.empty(placement.shape, device="meta") if placement else tensor)

    fills = init._no_grad_trunc_normal_, init.eye_, init.orthogonal_, init.sparse_
    return {fans: full_fans} | {fill: filling_the_whole(fill) for fill in fills}


def _rewriters() -> dict[Any, Any]:
    """Those that compute a module's weight from all of its elements."""

    def refusing(rewrite: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(rewrite)
        def rewrite_whole(module: Any, name: str = "weight", *args: Any, **kwargs: Any) -> Any:
            if placement_of(getattr(module, name)):
                problem = (
                    f"the {name} of this {type(module).__name__} is a shard, which would be taken "
                    "for the whole. Leave the layer unsplit."
                )
                raise ValueError(explain(rewrite.__name__, problem))
            return rewrite(module, name, *args, **kwargs)

        return rewrite_whole

    rewriters: list[Any] = [
        *(torch.nn.utils.spectral_norm, torch.nn.utils.weight_norm, parametrizations.orthogonal),
        *(parametrizations.spectral_norm, parametrizations.weight_norm),
        *(prune.l1_unstructured, prune.ln_structured),
    ]
    return {rewrite: refusing(rewrite) for rewrite in rewriters}


def _writers() -> dict[Any, Any]:
    """Those whose files have no room for a shard's mark."""
    writers: list[Any] = []
    with suppress(ImportError):
        from safetensors.torch import save, save_file

        writers += [save, save_file]
    with suppress(ImportError):
        # `save_pretrained` calls this one before it clears the folder of an earlier save.
        from huggingface_hub import split_torch_state_dict_into_shards

        writers.append(split_torch_state_dict_into_shards)
    return {writer: _refusing_shards(writer) for writer in writers}


def _refusing_shards(write: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(write)
    def write_whole(*args: Any, **kwargs: Any) -> Any:
        tensors = args[0] if args else kwargs.get("tensors", kwargs.get("state_dict"))
        # hvd's own formats record where each shard lies.
        is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("hvd.")
        for name, value in tensors.items() if isinstance(tensors, Mapping) and not is_ours else ():
            index, count = getattr(value, MARK, (0, 1))
            if count > 1:
                problem = (
                    f"{name} is only shard {index} of {count}, and the file would pass it off as "
                    "the whole. On every rank, call hvd.parallel.save_pretrained, or "
                    "hvd.parallel.full_state_dict(model) and save that."
                )
                raise ValueError(explain("save", problem))
        return write(*args, **kwargs)

    return write_whole
