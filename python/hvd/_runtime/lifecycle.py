"""`init` and `shutdown`."""

import atexit
import contextlib
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from hvd import _core
from hvd._bootstrap import Bootstrap, connect, this_worker
from hvd._collectives import handles
from hvd._common import Settings, set_rank
from hvd._process_set import ProcessSet, global_process_set, is_communicator
from hvd._runtime import recovery, worlds
from hvd._runtime.current import announce_change, current_world, set_world
from hvd._runtime.process_sets import register_at_init
from hvd._runtime.timeline import start_timeline_if_set
from hvd._runtime.world import World
from hvd.exceptions import PeerLostError

if TYPE_CHECKING:
    from mpi4py import MPI

# Past worlds that some rank has yet to leave, and then the latest.
_worlds: list[World] = []


def init(
    comm: "Sequence[int] | MPI.Comm | None" = None,
    process_sets: Sequence[ProcessSet] | str | None = None,
) -> None:
    """Start hvd. Every rank must call this before anything else; a lone process is a job of one.

    - `comm` narrows the job to a list of the launcher's ranks or, under MPI, to an mpi4py
      communicator. Only those ranks call `init`; any other gets `ValueError`.
    - `process_sets` is a list of `ProcessSet`s to register at once. Horovod's "dynamic" is
      accepted, though `add_process_set` works without it.

    A second call only registers its `process_sets`. Raises `ValueError` for a malformed setting. In
    a job of several ranks, it lifts the soft limit on open files to the hard one, since a transport
    may keep a socket for each peer.
    """
    sets = _listed_sets(process_sets)
    if current_world() is None:
        _start(lambda settings: connect(comm, settings, leave_for_good))
        if is_communicator(comm):
            global_process_set.mpi_comm = comm  # type: ignore[assignment]
    if sets:
        register_at_init(sets)


def shutdown() -> None:
    """Stop hvd on this rank. Its pending calls fail, and so do the others' calls that need it.

    Results that were never synchronized are freed. MPI keeps running, so `init` may follow. A
    script need not call this before it exits.
    """
    world = current_world()
    if world is not None:
        _stop()
        world.core.leave()


def restart() -> None:
    """`shutdown`, then `init` among the same ranks, or an elastic job's next generation."""
    if not _worlds:
        init()
        return
    given, last = global_process_set.mpi_comm, _worlds[-1].bootstrap
    shutdown()
    _start(lambda _: last.again())
    global_process_set.mpi_comm = given


@atexit.register
def _stop_at_exit() -> None:
    _stop()


def leave_for_good() -> None:
    """Leave every world, ahead of the exit."""
    shutdown()
    worlds.stop_all()
    _core.await_departures()


def _start(find_ranks: Callable[[Settings], Bootstrap]) -> None:
    worlds.refuse_forked_child("init")
    if (worker := this_worker()) is None:
        for past in _worlds:
            if failure := past.core.transport_failure():
                raise PeerLostError(f"init on rank {past.rank}: {failure}")
        _form_world(find_ranks)
        return
    while current_world() is None:
        worker.await_place(meanwhile=lambda: worlds.release(_worlds))
        for past in _worlds:  # all who live have left it
            past.bootstrap.close()
        with contextlib.suppress(PeerLostError):
            _form_world(find_ranks)


def _form_world(find_ranks: Callable[[Settings], Bootstrap]) -> None:
    settings = worlds.apply_settings()
    bootstrap = find_ranks(settings)
    set_rank(bootstrap.rank)
    try:
        world = worlds.start(bootstrap, settings)
        worlds.release(_worlds)
        for past in _worlds:
            past.core.close_timeline()  # late events must not land in the new world's file
        _worlds.append(world)
        set_world(world)
        world.add_set(range(world.size), bootstrap.allgather).bind(global_process_set)
        announce_change()
        start_timeline_if_set(world)
        if this_worker():
            recovery.carry_over(world)
    except BaseException:
        set_rank(None)
        shutdown()
        raise


def _stop() -> None:
    world = current_world()
    if world is None:
        return
    set_world(None)
    set_rank(None)
    worlds.stop(world)
    handles.clear()
    global_process_set.process_set_id, global_process_set.ranks = 0, []
    global_process_set.mpi_comm = None


def _listed_sets(process_sets: Any) -> list[ProcessSet]:
    if isinstance(process_sets, str) and process_sets.lower() == "dynamic":
        os.environ["HOROVOD_DYNAMIC_PROCESS_SETS"] = "1"  # scripts read it back
        return []
    if process_sets is None:
        return []
    if isinstance(process_sets, Sequence) and all(isinstance(s, ProcessSet) for s in process_sets):
        return list(process_sets)
    raise ValueError(
        f"init: process_sets is {process_sets!r}. Pass a list of ProcessSet, or 'dynamic'."
    )
