"""Parallel layers and sharded tables. Commits hold them whole, to suit any number of ranks."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hvd import _collectives, _runtime
from hvd._common import explain
from hvd._runtime import recovery
from hvd.torch._sharding import (
    Placement,
    Siblings,
    all_shards,
    parameters_of,
    placement_of,
    placements_of,
    sharded_optimizers,
    sharding_of,
)

_NAME = "elastic.shards"

_COPIES_MEND = (
    "Keep an average or a copy of a split model in a module, as copy.deepcopy(model) and torch's "
    "AveragedModel do."
)

_numbers: Any = WeakIdKeyDictionary()
_counter = itertools.count()


def placements_in(value: object) -> list[Placement]:
    """Those of a model's or an optimizer's tensors of which this rank has only a part."""
    return [each for each in map(placement_of, _tensors_in(value)) if each and each.group.size > 1]


def whole(name: str, value: object, snapshot: Any) -> Any:
    """`snapshot`, the state dict of `value`, with every shard joined. Collective.

    Each member of a group receives all of its bytes, one tensor or one parameter's state at a time.
    """
    if not placements_in(value):
        return snapshot
    snapshot, entries, placements = _entries(value, snapshot)
    for key, placement in placements.items():
        group = placement.group
        if group.siblings is Siblings.NONE and group.size < _runtime.size():
            problem = (
                f"{name!r} is split among only ranks {list(group.ranks)}, and all ranks resume "
                "from one commit. Split it among all of them."
            )
            raise ValueError(explain("commit", problem))
        parts = _collectives.allgather_object(_on_cpu(entries.get(key)), _NAME, group.process_set)
        if key in entries:
            entries[key] = _joined(f"{name}[{key!r}]", parts, placement)
    return snapshot


def own_part(value: object, snapshot: Any) -> Any:
    """The inverse of `whole`."""
    if not any(map(placement_of, _tensors_in(value))):
        return snapshot
    snapshot, entries, placements = _entries(value, snapshot)
    for key in placements.keys() & entries.keys():
        entries[key] = _cut(entries[key], placements[key])
    if isinstance(value, torch.nn.Module):  # it says whose shards they are
        snapshot._metadata = getattr(value.state_dict(), "_metadata", None)
    return snapshot


def check_no_copies(tensors: Iterable[torch.Tensor], placements: Sequence[Placement]) -> None:
    """Raise on all ranks if `tensors` hold copies of shards, which nothing could join."""
    shapes = {each.shard_shape(member) for each in placements for member in range(each.group.size)}
    alike = [tensor for tensor in tensors if tensor.shape in shapes]
    sums = [(t.shape, repr(t.detach().double().square().sum().item())) for t in alike]
    everyones = _collectives.allgather_object(sums, _NAME)
    if any(each != sums for each in everyones):
        problem = (
            "a value of the state has tensors that are shaped as shards and differ between the "
            f"ranks, and a commit would hold only one rank's. {_COPIES_MEND}"
        )
        raise ValueError(explain("commit", problem))


def check_none_split(tensors: Iterable[torch.Tensor]) -> None:
    """For values that are about to be broadcast."""
    for placement in filter(None, map(placement_of, tensors)):
        if placement.group.size > 1:
            problem = (
                f"a value of the state has a shard of a tensor of shape {placement.shape}, and "
                f"every rank would get rank 0's. {_COPIES_MEND}"
            )
            raise ValueError(explain("sync", problem))


def outside(values: Sequence[object]) -> dict[int, tuple[str, object]]:
    """The trainable shards and the sliced optimizer state that are in none of `values`."""
    modules = [value for value in values if isinstance(value, torch.nn.Module)]
    held = {_storage_id(t) for module in modules for t in _tensors_in(module) if placement_of(t)}
    found: dict[int, tuple[str, object]] = {}
    for tensor, placement in all_shards():
        if isinstance(tensor, torch.nn.Parameter):
            kind, trains = "a parallel layer's weight", tensor.requires_grad
        else:
            kind, trains = "a sharded table", placement.group.siblings is Siblings.NONE
        if trains and not tensor.is_inference() and _storage_id(tensor) not in held:
            found[_number(tensor)] = f"{kind} of shape {placement.shape}", tensor._version
    kept = [sharding_of(value) for value in values if isinstance(value, torch.optim.Optimizer)]
    for optimizer in sharded_optimizers():
        if (sharding := sharding_of(optimizer)) and sharding not in kept:
            slices = sharding.slices_in(optimizer)
            versions = [optimizer.state[param][key]._version for param, key in slices]
            found[_number(optimizer)] = f"the sharded state of {type(optimizer).__name__}", versions
    return found


def _obstacle() -> str | None:
    for _, placement in all_shards():
        return f"a parallel layer or a table of shape {placement.shape} is split for the old ranks"
    return None


recovery.obstacles.append(_obstacle)


def _number(value: object) -> int:
    """Unlike an id, it is never used again."""
    return int(_numbers.setdefault(value, next(_counter)))


def _storage_id(shard: torch.Tensor) -> object:
    return shard.untyped_storage()._cdata


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.nn.Module):
        yield from (*value.parameters(), *value.buffers())
    elif isinstance(value, torch.optim.Optimizer):
        yield from parameters_of(value)


def _entries(value: Any, snapshot: Any) -> tuple[Any, dict[Any, Any], dict[Any, Placement]]:
    """A copy of `snapshot`, its dict with an entry for each tensor, and the shards among those."""
    entries = snapshot = copy.copy(snapshot)
    if isinstance(value, torch.nn.Module):
        tensors: dict[Any, Any] = value.state_dict()
    else:
        tensors = dict(enumerate(parameters_of(value)))
        entries = snapshot["state"] = dict(snapshot["state"])
    placed = zip(tensors, placements_of(tensors.values()), strict=True)
    return snapshot, entries, {key: each for key, each in placed if each and each.group.size > 1}


def _on_cpu(entry: Any) -> Any:
    if isinstance(entry, dict):
        return {key: _on_cpu(item) for key, item in entry.items()}
    return entry.cpu() if isinstance(entry, torch.Tensor) else entry


def _joined(name: str, parts: list[Any], placement: Placement) -> Any:
    first = parts[0]
    if all(isinstance(part, dict) and part.keys() == first.keys() for part in parts):
        return {
            key: _joined(f"{name}[{key!r}]", [part[key] for part in parts], placement)
            for key in first
        }
    shapes = [placement.shard_shape(member) for member in range(len(parts))]
    if [getattr(part, "shape", None) for part in parts] == shapes:
        full = first.new_empty(placement.shape)
        for member, part in enumerate(parts):
            pieces = placement.pieces(part, member)
            for view, piece in zip(placement.views(full, member), pieces, strict=True):
                view.copy_(piece)
        return full
    try:
        torch.testing.assert_close(parts, [first] * len(parts), rtol=0, atol=0, equal_nan=True)
    except (AssertionError, TypeError):
        if not all(isinstance(part, str) and part == first for part in parts):
            problem = (
                f"{name} differs between the ranks but is not shaped as their shards, so it cannot "
                "be joined. Use an optimizer that keeps its state by element, such as Adam."
            )
            raise ValueError(explain("commit", problem)) from None
    return first


def _cut(entry: Any, placement: Placement) -> Any:
    if isinstance(entry, dict):
        return {key: _cut(item, placement) for key, item in entry.items()}
    return placement.take(entry) if getattr(entry, "shape", None) == placement.shape else entry
