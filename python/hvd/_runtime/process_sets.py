"""Which process sets exist, and the collective calls that add and remove them."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from hvd import _core
from hvd._collectives import allgather_object
from hvd._common import explain
from hvd._process_set import ProcessSet, global_process_set
from hvd._runtime import shared_memory
from hvd._runtime.shared_memory import Allgather
from hvd._runtime.world import require_world


@dataclass
class _Entry:
    id: int
    engine: _core.Engine | None  # None on ranks outside the set
    handles: list[ProcessSet] = field(default_factory=list)
    implicit: bool = False  # made for hvd's own use, so the program may still add it


_entries: dict[tuple[int, ...], _Entry] = {}
_freed_ids: deque[int] = deque()
_serials = itertools.count()  # unlike ids these are never reused, so stale messages match nothing
_watchers: list[Callable[[], None]] = []


def create(ranks: Sequence[int], allgather: Allgather) -> None:
    """Start the engine for `ranks`. Collective over the world, with the same ranks everywhere."""
    world = require_world("add_process_set")
    serial = next(_serials)
    hosts, memory = shared_memory.attach(world, ranks, serial, allgather)
    engine = world.core.add_engine(serial, ranks, hosts, memory) if world.rank in ranks else None
    _entries[tuple(ranks)] = _Entry(_freed_ids.popleft() if _freed_ids else len(_entries), engine)
    _announce()


def exists(ranks: Sequence[int]) -> bool:
    return tuple(ranks) in _entries


def ensure(sets: Iterable[Sequence[int]]) -> None:
    """Register those of `sets` that do not exist yet. Collective over the world if any."""
    for ranks in sets:
        if not exists(ranks):
            create(ranks, exchange)
            _entries[tuple(ranks)].implicit = True


def find(ranks: Sequence[int]) -> ProcessSet | None:
    """A handle on the registered set of these ranks, if there is one."""
    entry = _entries.get(tuple(ranks))
    if entry is None:
        return None
    if not entry.handles:
        bind(ProcessSet(ranks), ranks)
    return entry.handles[0]


def bind(process_set: ProcessSet, ranks: Sequence[int]) -> None:
    """Make `process_set` a handle on the registered set of these ranks."""
    entry = _entries[tuple(ranks)]
    if process_set not in entry.handles:
        entry.handles.append(process_set)
    process_set.process_set_id = entry.id
    process_set.ranks = list(ranks)
    process_set._engine = entry.engine


def clear() -> None:
    """Forget every set. The world stops their engines."""
    global _serials
    for entry in _entries.values():
        _unbind(entry)
    _entries.clear()
    _freed_ids.clear()
    _serials = itertools.count()
    global_process_set.process_set_id, global_process_set.ranks = 0, []
    global_process_set.mpi_comm = None
    _announce()


def ranks_by_id() -> dict[int, list[int]]:
    return {entry.id: list(ranks) for ranks, entry in _entries.items()}


def sizes_and_engines() -> dict[int, tuple[int, _core.Engine | None]]:
    return {entry.id: (len(ranks), entry.engine) for ranks, entry in _entries.items()}


def watch(watcher: Callable[[], None]) -> None:
    """Call `watcher` now, and after every change to the sets."""
    _watchers.append(watcher)
    watcher()


def check_agreed(operation: str, values: Sequence[Any]) -> None:
    """Raise unless every rank passed the same, given what each one passed."""
    for rank, value in enumerate(values):
        if value != values[0]:
            problem = (
                f"rank 0 passed {values[0]} and rank {rank} passed {value}. Every rank must pass "
                "the same process sets, in the same order."
            )
            raise ValueError(explain(operation, problem))


def check_ranks(operation: str, ranks: Sequence[int], size: int) -> None:
    if not ranks or len(set(ranks)) < len(ranks) or min(ranks) < 0 or max(ranks) >= size:
        problem = f"{list(ranks)} is no set of ranks. List some of 0 to {size - 1}, each once."
        raise ValueError(explain(operation, problem))


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Register a set and return it. All ranks must call this, members or not, in the same order."""
    size = len(require_world("add_process_set").hosts)
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if process_set.ranks is None or process_set.mpi_comm is not None:
        problem = "a set made from a communicator can only be passed to init. Pass its ranks here."
        raise NotImplementedError(explain("add_process_set", problem))
    ranks = process_set.ranks
    check_agreed("add_process_set", exchange(ranks))
    check_ranks("add_process_set", ranks, size)
    ensure([ranks])
    entry = _entries[tuple(ranks)]
    if not entry.implicit:
        problem = f"the set of ranks {ranks} exists already. Use that ProcessSet."
        raise ValueError(explain("add_process_set", problem))
    entry.implicit = False
    bind(process_set, ranks)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Unregister a set. All ranks must call this. False for the global set or an unknown one."""
    world = require_world("remove_process_set")
    if not process_set.process_set_id or process_set.ranks is None:
        return False
    check_agreed("remove_process_set", exchange(process_set.ranks))
    entry = _entries.pop(tuple(process_set.ranks))
    _unbind(entry)
    _freed_ids.append(entry.id)
    _announce()
    if entry.engine is not None:
        world.core.remove_engine(entry.engine)
    return True


def exchange(value: object) -> list[Any]:
    return allgather_object(value, name="hvd.process_sets")


def _announce() -> None:
    for watcher in _watchers:
        watcher()


def _unbind(entry: _Entry) -> None:
    for handle in entry.handles:
        handle.process_set_id = handle._engine = None
