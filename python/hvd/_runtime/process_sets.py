"""Horovod's process sets: one for each list of ranks, which all ranks add and remove together."""

from collections.abc import Iterable, Sequence
from typing import Any

from hvd._bootstrap import MpiBootstrap
from hvd._collectives import allgather_object, require_same
from hvd._common import explain
from hvd._process_set import ProcessSet, check_ranks
from hvd._runtime import recovery
from hvd._runtime.current import announce_change, current_world, require_world
from hvd._runtime.shared_memory import Ranks
from hvd._runtime.world import RegisteredSet, World

_SAME_SETS = "Every rank must pass the same process sets, in the same order."

_asked_for: dict[Ranks, None] = {}


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Register a `ProcessSet` or a list of ranks, and return the `ProcessSet`.

    All ranks must call this, members or not, in the same order. Raises `ValueError` if the ranks
    pass different sets, or if the set exists already. A set that was made from a communicator can
    only be passed to `init`.
    """
    world = require_world("add_process_set")
    is_given = isinstance(process_set, ProcessSet)
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if process_set.ranks is None or process_set.mpi_comm is not None:
        problem = "a set made from a communicator can only be passed to init. Pass its ranks here."
        raise NotImplementedError(explain("add_process_set", problem))
    restored = _restored(world, process_set)
    ranks = list(restored.asked) if restored else process_set.ranks
    if not world.awaits_meeting:
        require_same("add_process_set", "the set", ranks, _SAME_SETS)
    if restored:
        is_known = restored.handles and not is_given
        return restored.handles[0] if is_known else restored.bind(process_set)
    check_ranks("add_process_set", ranks, world.size)
    (registered,) = _find_or_add(world, [tuple(ranks)], implicit=True)
    if not registered.implicit:
        problem = f"the set of ranks {ranks} exists already. Use that ProcessSet."
        raise ValueError(explain("add_process_set", problem))
    registered.implicit = False
    return registered.bind(process_set)


def remove_process_set(process_set: ProcessSet) -> bool:
    """Unregister a process set, and return True; or False for the global set or an unknown one.

    All ranks must call this, members or not, in the same order.
    """
    world = require_world("remove_process_set")
    if not process_set.process_set_id or process_set.process_set_id not in world.sets:
        return False
    require_same("remove_process_set", "the set", process_set.ranks, _SAME_SETS)
    world.remove_set(world.sets[process_set.process_set_id])
    announce_change()
    return True


def ensure_sets(sets: Iterable[Sequence[int]]) -> None:
    """Register, for hvd's own use, those that do not exist. Collective over the world if any.

    They are made together, which suits a layout: many sets, of which each rank is in a few.
    """
    _find_or_add(require_world("add_process_set"), list(map(tuple, sets)), implicit=True)


def find_set(ranks: Sequence[int]) -> ProcessSet | None:
    """A handle on the registered set of these ranks, if there is one."""
    registered = require_world("add_process_set").find_set(ranks)
    if registered is None:
        return None
    return registered.handles[0] if registered.handles else registered.bind(ProcessSet(ranks))


def ranks_by_id() -> dict[int, list[int]]:
    world = current_world()
    return {each.id: list(each.ranks) for each in world.sets.values()} if world else {}


def sets_asked_for() -> list[Ranks]:
    """The ranks that the program has passed so far, in its order."""
    return list(_asked_for)


def register_at_init(sets: list[ProcessSet]) -> None:
    """Register `init`'s sets in Horovod's order: those made from communicators come first."""
    world = require_world("init")
    restored = [(process_set, _restored(world, process_set)) for process_set in sets]
    for process_set, registered in restored:
        if registered:
            registered.bind(process_set)
    sets = [process_set for process_set, registered in restored if not registered]
    if not sets:
        return
    sets = sorted(sets, key=lambda s: s.mpi_comm is None)
    mine = [_members(world, process_set) for process_set in sets]
    outline = ["a communicator" if s.mpi_comm is not None else s.ranks for s in sets]
    require_same("init", "process_sets", outline, _SAME_SETS)

    # A split communicator stands for several sets: one for each group that some rank passed.
    found: dict[Ranks, RegisteredSet] = {}
    for process_set, own in zip(sets, mine, strict=True):
        passed = [own] if process_set.mpi_comm is None else _exchange(own)
        groups = sorted({ranks for ranks in passed if ranks is not None})
        for group in groups:
            check_ranks("init", group, world.size)
        found.update(zip(groups, _find_or_add(world, groups, implicit=False), strict=True))

    seen: set[Ranks] = {tuple(range(world.size))}
    repeated = None
    for process_set, ranks in zip(sets, mine, strict=True):
        if ranks in seen:
            repeated = ranks
        elif ranks is not None:
            seen.add(ranks)
            found[ranks].bind(process_set)
    if repeated:
        problem = f"the set of ranks {list(repeated)} is the global set or listed twice. Drop it."
        raise ValueError(explain("init", problem))


def _restored(world: World, process_set: ProcessSet) -> RegisteredSet | None:
    """The set from before a recovery that the program is adding again, or as a newcomer."""
    ranks = tuple(process_set.ranks or ())
    _asked_for[ranks] = None
    sets = [each for each in world.sets.values() if each.asked]
    found = [
        *(each for each in sets if process_set in each.handles),
        *(each for each in sets if each.asked == ranks),
        *(each for each in sets if ranks and each.ranks == ranks),
    ]
    if not found and world.awaits_meeting:
        recovery.object_to_joining(f"its script adds the process set {list(ranks)}, which is new")
    return found[0] if found else None


def _members(world: World, process_set: ProcessSet) -> Ranks | None:
    """The set's ranks as this rank knows them; None for a communicator that leaves it out."""
    if process_set.mpi_comm is None:
        return tuple(process_set.ranks or ())
    if not process_set.mpi_comm:
        return None
    if not isinstance(world.bootstrap, MpiBootstrap):
        problem = "a set is a communicator, but this job runs over TCP. Pass its ranks instead."
        raise ValueError(explain("init", problem))
    return world.bootstrap.ranks_of(process_set.mpi_comm)


def _find_or_add(world: World, sets: list[Ranks], *, implicit: bool) -> list[RegisteredSet]:
    found = {ranks: world.find_set(ranks) for ranks in sets}
    missing = [ranks for ranks, registered in found.items() if registered is None]
    added = {each.ranks: each for each in world.add_sets(missing, _exchange)} if missing else {}
    for registered in added.values():
        registered.implicit = implicit
    if added:
        announce_change()
    return [found[ranks] or added[ranks] for ranks in sets]


def _exchange(value: object) -> list[Any]:
    # Not the bootstrap's, which neither Ctrl-C nor a stall report would reach.
    return allgather_object(value, name="hvd.process_sets")
