"""State dicts of the plain model, from and into a parallel one."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from hvd._collectives import all_or_none
from hvd._common import explain
from hvd.parallel._base import agreement, initial, primitives, unmarked_metadata
from hvd.parallel._layer import ParallelLayer
from hvd.torch._sharding import Group, mark, placement_of, unmarked


@torch.no_grad()
def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The unsplit model's state dict, as a copy on the CPU.

    All members of a group call it, and each gets all of it. Tied weights stay tied.
    """
    check_new_shards(model)
    state = model.state_dict(keep_vars=True)
    copies: dict[torch.Tensor, torch.Tensor] = {}
    for key, value in state.items():
        if isinstance(value, torch.Tensor):
            if value not in copies:
                own, placement = unmarked(value).detach().cpu(), placement_of(value)
                copies[value] = (
                    own.clone() if placement is None else primitives.joined(own, placement)
                )
            state[key] = copies[value]
    vars(state)["_metadata"] = unmarked_metadata(state)
    return state


def load_full_state_dict(model: nn.Module, state: Mapping[str, Any], strict: bool = True) -> Any:
    """As `model.load_state_dict`, from the unsplit model's state or a `full_state_dict`.

    All members of a group pass the state, and read only their shards of it, so it may be mapped
    from a file. If it does not fit on any of them, all raise and nothing is loaded.

    A layer's own `load_state_dict` also cuts a full tensor, but without that check. If only some
    members load, or all load one unmarked shard, the next forward pass raises.
    """
    operation = "load_full_state_dict"
    current = model.state_dict(keep_vars=True)
    with ExitStack() as agreements:
        for group in groups_of(current.values()):
            agreements.enter_context(all_or_none(operation, group.process_set))
        if not isinstance(state, Mapping):
            problem = f"state is a {type(state).__qualname__}. Pass a state dict on every rank."
            raise TypeError(explain(operation, problem))
        if strict and state.keys() != current.keys():
            problem = (
                f"the state lacks {[key for key in current if key not in state]} and has the "
                f"unknown {[key for key in state if key not in current]}. Pass this model's "
                "state, or strict=False."
            )
            raise ValueError(explain(operation, problem))
        own: Any = OrderedDict(
            (key, _own_part(operation, key, value, current.get(key)))
            for key, value in state.items()
        )
    own._metadata = unmarked_metadata(state)
    return model.load_state_dict(own, strict)


def check_new_shards(model: nn.Module) -> None:
    """As a forward pass would, so that no shard is joined with those of another model."""
    layers = [module for module in model.modules() if isinstance(module, ParallelLayer)]
    for layer in layers:
        layer._note()
    for group in groups_of(layer.weight for layer in layers):
        agreement.meet(group, torch.device("cpu"), training=False)


def groups_of(values: Iterable[object]) -> list[Group]:
    placements = (placement_of(value) for value in values if isinstance(value, torch.Tensor))
    return list(dict.fromkeys(placement.group for placement in placements if placement))


def _own_part(operation: str, key: str, full: Any, current: object) -> Any:
    """Checked, and unlike a layer's own cut a view where it can be: a table may fill the memory."""
    if not isinstance(current, torch.Tensor) or nn.parameter.is_lazy(current):
        return full
    placement = placement_of(current)
    full = initial.matrix_like(operation, key, full, tuple((placement or current).shape))
    if placement is None:
        return full
    own = next(placement.views(full)) if len(placement.ranges) == 1 else placement.take(full)
    return mark(own, placement)
