"""Copies an optimizer's state from the root, whatever it holds and whatever the others have.

The structure travels pickled, with a description in place of each dense tensor. The tensors
follow as broadcasts, so they are never serialised.
"""

import io
import pickle
from typing import Any

import cloudpickle
import torch

from hvd import _collectives, _runtime
from hvd._common import explain
from hvd._process_set import global_process_set
from hvd.exceptions import MismatchError
from hvd.torch._optimizer.options import has_shards
from hvd.torch._sharding import (
    Source,
    broadcast_all,
    local_state_dict,
    parameters_of,
    placement_of,
    sharding_of,
    sources,
)

_NAME = "optimizer_state"


def broadcast_state(optimizer: torch.optim.Optimizer, root_rank: int) -> None:
    """A shard's state comes from where the shard does, and all the rest from the root."""
    params = parameters_of(optimizer)
    _check_same_groups(optimizer)
    everyone = Source(root_rank, global_process_set)
    if _is_sliced(optimizer, root_rank):
        sliced = local_state_dict(optimizer)
        received = _share(sliced | {"state": {}}, params, everyone) | {"state": sliced["state"]}
    elif has_shards(optimizer):
        received = _share_by_source(optimizer, params, root_rank)
    else:
        own = optimizer.state_dict() if _runtime.rank() == root_rank else None
        received = _share(own, params, everyone)
    if _runtime.rank() != root_rank:
        load_exactly(optimizer, received)


def load_exactly(optimizer: torch.optim.Optimizer, received: dict[str, Any]) -> None:
    """`load_state_dict`, for state that has the right dtypes and devices already."""
    groups, state = optimizer.param_groups, optimizer.state
    optimizer.load_state_dict(received)
    if type(groups) is list and optimizer.param_groups is not groups:
        _move_back(optimizer, groups, state)
    if type(optimizer).state_dict is torch.optim.Optimizer.state_dict:
        # Loading casts state to its parameter's dtype and garbles strings.
        for index, param in enumerate(parameters_of(optimizer)):
            if index in received["state"]:
                optimizer.state[param] = received["state"][index]


def _move_back(optimizer: torch.optim.Optimizer, groups: list[dict[str, Any]], state: Any) -> None:
    """Put what was loaded into the containers that loading has replaced.

    The root loads nothing, so there a scheduler or a wrapper that holds them stays in touch.
    """
    holders = _holders(optimizer, optimizer.param_groups)
    loaded: list[Any] = [*optimizer.param_groups, optimizer.state]
    for old, new in zip([*groups, state], loaded, strict=True):
        if old is not new:
            old.clear()
            old.update(new)
    for holder in holders:
        holder.param_groups, holder.state = groups, state


def _holders(optimizer: torch.optim.Optimizer, groups: object) -> list[torch.optim.Optimizer]:
    """It, and the optimizers within it that have these `groups`, as Lookahead's inner one has."""
    found = [optimizer]
    for holder in found:
        for value in [*vars(holder).values(), *vars(holder).get("_originals", ())]:
            is_new = isinstance(value, torch.optim.Optimizer) and value not in found
            if is_new and value.param_groups is groups:
                found.append(value)
    return found


def _is_sliced(optimizer: torch.optim.Optimizer, root_rank: int) -> bool:
    """Whether the root holds only its slice of the state, so that each rank must keep its own."""
    sharding = sharding_of(optimizer)
    if sharding is None:
        return False
    sliced = _collectives.allgather_object(bool(sharding.slices_in(optimizer)), _NAME)
    if root_rank in range(len(sliced)) and sliced[root_rank] and not all(sliced):
        problem = (
            f"rank {root_rank} holds only its slice of the state, and rank {sliced.index(False)} "
            "has none. Load a consolidated state dict on the root, or use hvd.train's checkpoints."
        )
        raise ValueError(explain("broadcast_optimizer_state", problem))
    return all(sliced)


def _share_by_source(
    optimizer: torch.optim.Optimizer, params: list[torch.Tensor], root_rank: int
) -> Any:
    own = local_state_dict(optimizer)
    everyone = Source(root_rank, global_process_set)
    indices: dict[Source | None, list[int]] = {}
    for index, source in enumerate(sources(params, root_rank)):
        indices.setdefault(source, []).append(index)
    _check_sources_have_state(own["state"], params, root_rank)
    received = _share(own | {"state": {}}, params, everyone)
    for source, listed in indices.items():
        state = {index: own["state"][index] for index in listed if index in own["state"]}
        received["state"] |= state if source is None else _share(state, params, source)
    return received


def _share(value: Any, params: list[torch.Tensor], source: Source) -> Any:
    """The source's `value`."""
    is_root = _runtime.rank() == source.rank
    tensors: list[torch.Tensor] = []
    outline = _outline(value, params, tensors) if is_root else b""
    outline = _collectives.broadcast_object(outline, source.rank, _NAME, source.process_set)
    received = value if is_root else _allocate(outline, params, tensors)
    broadcast_all((f"{_NAME}.{i}", tensor, source) for i, tensor in enumerate(tensors))
    return received


def _check_sources_have_state(
    state: dict[int, Any], params: list[torch.Tensor], root_rank: int
) -> None:
    """The root's state cannot stand in for that of the other shards in its group."""
    groups = {i: p.group.ranks for i, p in enumerate(map(placement_of, params)) if p is not None}
    reports = _collectives.allgather_object((groups, {i for i in groups if state.get(i)}), _NAME)
    root_groups, on_root = reports[root_rank]
    for index, ranks in root_groups.items():
        for rank in ranks:
            if (index in reports[rank][1]) != (index in on_root):
                problem = (
                    f"of ranks {root_rank} and {rank}, only one has state for its shard of "
                    f"parameter {index}. Load each shard's state on all of {list(ranks)}."
                )
                raise ValueError(explain("broadcast_optimizer_state", problem))


def _full_shape(param: torch.Tensor) -> tuple[int, ...]:
    return tuple((placement_of(param) or param).shape)


def _check_same_groups(optimizer: torch.optim.Optimizer) -> None:
    own = [list(map(_full_shape, group["params"])) for group in optimizer.param_groups]
    _collectives.require_same(
        "broadcast_optimizer_state",
        "the list of each parameter group's shapes",
        own,
        "Mismatched optimizers cannot share a state. Build the same one on every rank.",
        MismatchError,
    )


def _outline(
    state_dict: dict[str, Any], params: list[torch.Tensor], tensors: list[torch.Tensor]
) -> bytes:
    """Pickle `state_dict`, appending its dense tensors to `tensors` instead."""
    first_on = {param.device: index for index, param in reversed(list(enumerate(params)))}
    numbers: dict[int, int] = {}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> Any:
            if type(value) is not torch.Tensor or value.layout is not torch.strided:
                return None
            if id(value) not in numbers:
                numbers[id(value)] = len(tensors)
                tensors.append(value)
            # Ranks use different devices, so name a parameter that shares this tensor's.
            neighbour = None if value.is_cpu else first_on.get(value.device, 0)
            strides = torch.empty_like(value, device="meta").stride()
            return numbers[id(value)], tuple(value.shape), strides, value.dtype, neighbour

    stream = io.BytesIO()
    Pickler(stream).dump(state_dict)
    return stream.getvalue()


def _allocate(outline: bytes, params: list[torch.Tensor], tensors: list[torch.Tensor]) -> Any:
    """Unpickle an outline, with empty tensors that are also appended to `tensors`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, description: Any) -> torch.Tensor:
            number, shape, strides, dtype, neighbour = description
            if number == len(tensors):
                device = "cpu" if neighbour is None else params[neighbour].device
                tensors.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
            return tensors[number]  # type: ignore[no-any-return]

    return Unpickler(io.BytesIO(outline)).load()
