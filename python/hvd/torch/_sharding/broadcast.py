"""Broadcasting many tensors at once, without overwriting a shard with a different one."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from hvd import _collectives, _runtime
from hvd._common import explain
from hvd._process_set import ProcessSet, global_process_set
from hvd.exceptions import HorovodInternalError
from hvd.torch._placement import placements_of


class Source(NamedTuple):
    """Who sends a tensor, and to whom."""

    rank: int
    process_set: ProcessSet


def sources(tensors: Iterable[object], root_rank: int) -> list[Source | None]:
    """Where each tensor comes from; None for a shard that no other rank holds."""
    found: list[Source | None] = []
    for placement in placements_of(tensors):
        if placement is None:
            found.append(Source(root_rank, global_process_set))
            continue
        if not 0 <= operator.index(root_rank) < _runtime.size():
            problem = f"root_rank is {root_rank}. Pass a rank from 0 to {_runtime.size() - 1}."
            raise ValueError(explain("broadcast", problem))
        replicas = placement.group.replicas()
        beside_root = placement.group.replica_beside(root_rank)
        found.append(None if replicas is None else Source(beside_root, replicas))
    return found


def broadcast_placed(named: Sequence[tuple[str | None, Any]], root_rank: int) -> None:
    """Broadcast each tensor in place, from its source."""
    pairs = zip(named, sources((tensor for _, tensor in named), root_rank), strict=True)
    broadcast_all((name, tensor, source) for (name, tensor), source in pairs if source)


def broadcast_all(tensors: Iterable[tuple[str | None, Any, Source]]) -> None:
    """Broadcast named tensors in place and together. None is left in flight by another's error."""
    handles, failures = [], []
    try:
        for name, tensor, source in tensors:
            handles.append(
                _collectives.broadcast_async_(tensor, source.rank, name, source.process_set)
            )
    except Exception as failure:
        failures.append(failure)
    for handle in handles:
        try:
            _collectives.synchronize(handle)
        except HorovodInternalError as failure:
            failures.append(failure)
    if failures:
        raise failures[0]
