"""What an elastic job's workers take from one world into the next.

A *survivor* is within `elastic.run` when it forms the world, and a *newcomer* is at the top of its
script. So the world starts with the survivors' process sets, and the newcomer finds its own among
those. It can make no collective, which nobody would answer, until all have met in `run`.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hvd import _core
from hvd._bootstrap import this_worker
from hvd._collectives import allgather_object
from hvd._runtime.current import announce_change, current_world
from hvd._runtime.world import RegisteredSet, World

# Each front end adds its own. The first say why this process cannot go on in the new world, if so.
obstacles: list[Callable[[], str | None]] = []
# These run on all ranks once they have met, and forget whatever ranks had agreed on before.
fresh_starts: list[Callable[[], None]] = []
# `hvd.elastic` adds one, which takes a newcomer's objection to the others and never returns.
objectors: list[Callable[[str], None]] = []

_SUBMITS = "submit", "run", "submit_one", "run_one", "pair_with"

_carried: list[RegisteredSet] | None = None  # while this process forms a world as a survivor
_exchange = functools.partial(allgather_object, name="hvd.recovery")


class _Gate:
    """Stands for an engine of a newcomer's."""

    def __init__(self, engine: _core.Engine) -> None:
        self.engine = engine

    def __getattr__(self, name: str) -> Any:
        if name in _SUBMITS:
            before_collective()
        return getattr(self.engine, name)


@contextmanager
def surviving() -> Iterator[None]:
    """Within this, `init` brings the program's process sets into the next world."""
    global _carried
    world = current_world()
    _carried = [s for s in world.sets.values() if s.id and not s.implicit] if world else []
    try:
        yield
    finally:
        _carried = None


def carry_over(world: World) -> None:
    """Collective, as a worker's `init` ends. Cost: a small allgather, and making the sets."""
    own = None if _carried is None else {past.id: past.asked or past.ranks for past in _carried}
    # Survivors differ only about a set that they were adding or removing, and will again.
    sets = next((each for each in _exchange(own) if each is not None), None)
    if sets is None:
        return
    world.restore_sets(sets, _exchange)
    for past in _carried or ():
        if sets.get(past.id) == (past.asked or past.ranks):
            for handle in past.handles:
                world.sets[past.id].bind(handle)
    world.awaits_meeting = True
    if _carried is None:
        _replace_engines(world, _Gate)
    announce_change()


def may_resize() -> bool:
    """Whether the job can grow under this process, so that no graph may count on being alone."""
    return this_worker() is not None


def awaits_meeting() -> bool:
    """Whether this world has survivors, and its ranks have yet to meet in `run`."""
    world = current_world()
    return world is not None and world.awaits_meeting


def is_newcomer() -> bool:
    world = current_world()
    return world is not None and world.awaits_meeting and isinstance(world.sets[0].engine, _Gate)


def object_to_joining(reason: str) -> None:
    """End this process, and have the job restart."""
    for objector in objectors:
        objector(reason)


def before_collective() -> None:
    if is_newcomer():
        object_to_joining("its script makes a collective call before elastic.run")


def begin_meeting(world: World) -> None:
    """From here on, collectives pass."""
    if is_newcomer():
        _replace_engines(world, lambda gate: gate.engine)
    world.awaits_meeting = False
    announce_change()


def _replace_engines(world: World, replace: Callable[[Any], Any]) -> None:
    for registered in world.sets.values():
        if registered.engine is not None:
            registered.engine = replace(registered.engine)
            for handle in registered.handles:
                registered.bind(handle)
