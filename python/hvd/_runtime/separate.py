"""Worlds apart from that of `init`, so that either may start first, end first and start again."""

import dataclasses
import time

from hvd._bootstrap import Bootstrap, connect, connect_through, this_worker
from hvd._common import Settings
from hvd._runtime import worlds
from hvd._runtime.lifecycle import leave_for_good
from hvd._runtime.world import World

# How long `end` waits for the other ranks. Shorter would more often keep the world's sockets until
# the next `start` or `end`; longer would hold up a rank that has finished early.
_PATIENCE_SECONDS = 1.0

_past: list[World] = []  # which some rank has yet to leave


def meet_by_launcher(operation: str, seconds: float) -> Bootstrap:
    """Find the ranks as `init` does."""
    if this_worker():
        raise RuntimeError(
            f"{operation}: the ranks of an elastic job change, and torch's groups cannot follow. "
            "Use hvd.elastic without torch.distributed, or start a job of a fixed size."
        )
    return connect(None, _meeting_settings(operation, seconds), leave_for_good)


def meet_in_store(operation: str, store: object, rank: int, size: int, seconds: float) -> Bootstrap:
    """Find them through one of torch's stores."""
    return connect_through(store, rank, size, _meeting_settings(operation, seconds), leave_for_good)


def start(bootstrap: Bootstrap) -> World:
    """A world with two sets of all its ranks: 0 for the program, and 1 for making further sets."""
    world = worlds.start(bootstrap, worlds.apply_settings())
    try:
        world.add_sets([tuple(range(world.size))] * 2, bootstrap.allgather)
    except BaseException:
        end(world, waits=False)
        raise
    worlds.release(_past)
    return world


def end(world: World, *, waits: bool) -> None:
    """Leave it, which fails only the work that this rank has not finished."""
    if not worlds.is_running(world):
        return
    worlds.stop(world)
    world.core.leave()
    _past.append(world)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    worlds.release(_past)
    while waits and world in _past and time.monotonic() < deadline:
        time.sleep(0.001)
        worlds.release(_past)


def _meeting_settings(operation: str, seconds: float) -> Settings:
    worlds.refuse_forked_child(operation)
    settings = worlds.apply_settings()
    limit = min(seconds, settings.stall_shutdown_seconds)
    return dataclasses.replace(settings, stall_shutdown_seconds=limit)
