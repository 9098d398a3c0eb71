"""Functions of torch and of its neighbours that would take a shard for the whole, made to know it.

They change once a process holds a shard, and do to any other tensor what they did before.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import init
from torch.nn.utils import parametrizations, prune
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from hvd._common import explain
from hvd.torch import _patches
from hvd.torch._placement import Placement, placement_of
from hvd.torch._sharding.state import check_elementwise, parameters_of
from hvd.torch._sharding.tensors import (
    MARK,
    Shard,
    ShardParameter,
    check_own,
    filling_the_whole,
    mark,
    unmarked,
)

_retired: Any = WeakIdKeyDictionary()  # the name of each parameter that shards have replaced


@functools.cache
def guard_shards() -> None:
    _patches.install()  # so that torch.compile leaves the collectives alone
    _patches.count_as_plain(Shard, ShardParameter)
    _guard_optimizers()
    _patches.replace_everywhere(_initialisers() | _rewriters() | _writers())


def retire(param: Tensor, name: str) -> None:
    """Note that the model no longer uses `param`, so that to step it would train nothing."""
    _retired[param] = name


def _guard_optimizers() -> None:
    register_optimizer_step_pre_hook(_check_step)
    save, load = Optimizer.state_dict, Optimizer.load_state_dict

    @functools.wraps(save)
    def state_dict(self: Optimizer) -> dict[str, Any]:
        saved = save(self)
        for key, placement in _shards_in(self, saved):
            saved["state"][key] = {
                name: mark(value.detach(), placement) if _lies_as(value, placement) else value
                for name, value in saved["state"][key].items()
            }
        return saved

    @functools.wraps(load)
    def load_state_dict(self: Optimizer, state_dict: dict[str, Any]) -> None:
        mend = "Load each rank's own file, or use hvd.train's checkpoints."
        own = {}
        for key, placement in _shards_in(self, state_dict):
            entry = state_dict["state"][key]
            for name, value in entry.items():
                check_own(f"{name} of parameter {key}", getattr(value, MARK, None), placement, mend)
            own[key] = {name: unmarked(value) for name, value in entry.items()}
        load(self, {**state_dict, "state": {**state_dict["state"], **own}} if own else state_dict)

    Optimizer.state_dict = state_dict  # type: ignore[method-assign]
    Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign]


def _shards_in(optimizer: Optimizer, saved: Mapping[str, Any]) -> Iterator[tuple[Any, Placement]]:
    """The key in `saved["state"]`, and the placement, of each shard that has state there."""
    keys = (key for group in saved.get("param_groups", ()) for key in group["params"])
    for param, key in zip(parameters_of(optimizer), keys, strict=False):
        if (placement := placement_of(param)) and key in saved.get("state", ()):
            yield key, placement


def _lies_as(value: object, placement: Placement) -> bool:
    return isinstance(value, Tensor) and value.shape == placement.shard_shape()


def _check_step(optimizer: Optimizer, *_: object) -> None:
    for param in parameters_of(optimizer) if _retired else ():
        if param in _retired:
            problem = (
                f"the optimizer holds {_retired[param]} as it was before parallelize, and would "
                "never train its shards. Build the optimizer afterwards."
            )
            raise ValueError(explain("step", problem))
    check_elementwise(optimizer)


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
                    "the whole. Call hvd.parallel.full_state_dict(model) on every rank, and save "
                    "that; save_pretrained takes it as state_dict."
                )
                raise ValueError(explain("save", problem))
        return write(*args, **kwargs)

    return write_whole
