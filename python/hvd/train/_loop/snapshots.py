"""Other values for a model's weights: the best so far, and their running mean. Both on the host."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from hvd.torch._sharding import placement_of
from hvd.train._loop.alignment import saved_buffers
from hvd.train._loop.join_context import tables_in

Snapshot = dict[str, Any]


def take(model: nn.Module) -> Snapshot:
    return _mapped(model.state_dict(keep_vars=True), _copy)


def buffers(model: nn.Module) -> Snapshot:
    """Of those that every rank holds whole."""
    whole = {name: b for name, b in saved_buffers(model).items() if placement_of(b) is None}
    return _mapped(whole, _copy)


def averaged(mean: Snapshot, samples: int, model: nn.Module) -> Snapshot:
    """The `mean` of so many earlier `samples`, with the model's weights as one more.

    torch's AveragedModel would deep-copy the model, and round the mean to its dtype.
    """

    def updated(name: str, value: Tensor) -> Tensor:
        wide = torch.promote_types(value.dtype, torch.float32)
        sample = value.detach().to("cpu", wide, copy=True)
        return torch.lerp(mean[name].to(wide), sample, 1 / (samples + 1)) if samples else sample

    rows = {id(shard.weight) for tables in tables_in(model) for shard in tables.shards}
    weights = {
        name: value
        for name, value in model.state_dict(keep_vars=True).items()
        if id(value) in rows
        or (isinstance(value, nn.Parameter) and (value.is_floating_point() or value.is_complex()))
    }
    return _mapped(weights, updated)


def restore(model: nn.Module, snapshot: Snapshot) -> None:
    state = model.state_dict()
    state.update(snapshot)
    model.load_state_dict(state)


def tracking_norms(model: nn.Module) -> list[_BatchNorm]:
    """The batch normalisations whose statistics a training pass would update."""
    return [
        module
        for module in model.modules()
        if isinstance(module, _BatchNorm)
        and module.track_running_stats
        and (module.training or not model.training)
    ]


@contextmanager
def measuring_afresh(norms: list[_BatchNorm]) -> Iterator[None]:
    """Within this, the statistics become the plain mean over the batches that pass."""
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum = None
    try:
        yield
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum


def _copy(_: str, value: Any) -> Any:
    is_tensor = isinstance(value, Tensor)
    return value.detach().to("cpu", copy=True) if is_tensor else copy.deepcopy(value)


def _mapped(state: Mapping[str, Any], function: Callable[[str, Any], Any]) -> Snapshot:
    """Tied entries stay tied."""
    results: dict[int, Any] = {}
    for name, value in state.items():
        if id(value) not in results:
            results[id(value)] = function(name, value)
    return {name: results[id(value)] for name, value in state.items()}
