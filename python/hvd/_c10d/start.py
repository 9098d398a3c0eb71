"""Making torch's groups: a world for the default one, and a process set of it for each other.

Sharing the world of `hvd.init()` would tie their lives together. A world for each group would lose
MPI and the global ranks.
"""

import atexit
import functools
from typing import Any

from hvd._c10d.exit import quiet_threads
from hvd._c10d.group import ProcessGroup
from hvd._c10d.init_method import take_bootstrap
from hvd._c10d.options import seconds_of
from hvd._runtime import World, separate, worlds
from hvd.exceptions import HorovodInternalError

_default: World | None = None

atexit.register(quiet_threads)


def create_group(options: Any) -> ProcessGroup:
    """torch's creator, which only the members call. The default group has no list of ranks."""
    global _default
    ranks = tuple(options.global_ranks_in_group)
    if ranks and _default is not None:
        return _group_within(_default, ranks, options)
    operation = "new_group" if ranks else "init_process_group"
    store, seconds = options.store, seconds_of(options.timeout)
    bootstrap = take_bootstrap(store, is_for_default=not ranks) or separate.meet_in_store(
        operation, store, options.group_rank, options.group_size, seconds
    )
    world = separate.start(bootstrap)
    if not ranks:
        _default = world
    everyone = world.sets[0]
    assert everyone.engine is not None
    close = functools.partial(_close_world, world)
    return ProcessGroup(everyone.engine, everyone.ranks, options.timeout, close)


def _group_within(world: World, ranks: tuple[int, ...], options: Any) -> ProcessGroup:
    worlds.refuse_forked_child("new_group")
    meeting = world.sets[1].engine
    assert meeting is not None
    meeting.set_timeout(seconds_of(options.timeout))
    try:
        added = world.add_set_among_members(ranks, meeting)
    except HorovodInternalError as failure:
        problem = f"not all of the ranks {list(ranks)} have come. Call it on each. {failure}"
        raise type(failure)(f"new_group on rank {world.rank}: {problem}") from None
    assert added.engine is not None

    def close(aborted: bool) -> None:
        if worlds.is_running(world):
            world.remove_set(added)

    return ProcessGroup(added.engine, ranks, options.timeout, close)


def _close_world(world: World, aborted: bool) -> None:
    global _default
    if world is _default:
        _default = None
    separate.end(world, waits=not aborted)
