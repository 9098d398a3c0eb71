"""`init` and `shutdown`."""

import atexit
import contextlib
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from hvd import _core
from hvd._arrays import gpu
from hvd._bootstrap import Bootstrap, connect, this_worker
from hvd._collectives import handles
from hvd._common import Settings, read_settings, set_rank
from hvd._process_set import ProcessSet, global_process_set, is_communicator
from hvd._runtime.current import announce_change, current_world, set_world
from hvd._runtime.process_sets import register_at_init
from hvd._runtime.timeline import start_timeline
from hvd._runtime.world import World
from hvd.exceptions import HorovodInternalError, PeerLostError

if TYPE_CHECKING:
    from mpi4py import MPI

# Past worlds that some rank has yet to leave, and then the latest.
_worlds: list[World] = []


def init(
    comm: "Sequence[int] | MPI.Comm | None" = None,
    process_sets: Sequence[ProcessSet] | str | None = None,
) -> None:
    """Start hvd. Every rank must call this before anything else; a lone process is a job of one.

    `comm` narrows the job to an mpi4py communicator or to a list of MPI_COMM_WORLD's ranks.
    `process_sets` are registered at once. "dynamic" is accepted, though `add_process_set` works
    without it. A second call only registers its `process_sets`.
    """
    sets = _listed_sets(process_sets)
    if current_world() is None:
        _start(lambda settings: connect(comm, settings, _leave_for_good))
        if is_communicator(comm):
            global_process_set.mpi_comm = comm  # type: ignore[assignment]
    if sets:
        register_at_init(sets)


def shutdown() -> None:
    """Stop hvd on this rank. What it has pending fails, and so does what others await from it.

    MPI keeps running, so `init` may follow.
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


# At exit it is the core that leaves, once it knows that this rank has not failed. Otherwise the
# others' errors about its leaving would bury the cause.
@atexit.register
def _stop_at_exit() -> None:
    _stop()


def _leave_for_good() -> None:
    shutdown()
    _core.await_departures()


def _start(find_ranks: Callable[[Settings], Bootstrap]) -> None:
    if _worlds and _core.is_forked_child():
        raise HorovodInternalError(
            "init: this process was forked from a rank, and has no place in the job. Call hvd "
            "only in the rank itself."
        )
    if (worker := this_worker()) is None:
        for past in _worlds:
            if failure := past.core.transport_failure():
                raise PeerLostError(f"init on rank {past.rank}: {failure}")
        _form_world(find_ranks)
        return
    while current_world() is None:
        worker.await_place(meanwhile=_release_past_worlds)
        for past in _worlds:  # all who live have left it
            past.bootstrap.close()
        with contextlib.suppress(PeerLostError):
            _form_world(find_ranks)


def _release_past_worlds() -> None:
    _worlds[:] = [past for past in _worlds if not past.try_release()]


def _form_world(find_ranks: Callable[[Settings], Bootstrap]) -> None:
    settings = read_settings()
    _core.use_vector_path(settings.vector_path)
    bootstrap = find_ranks(settings)
    set_rank(bootstrap.rank)
    try:
        world = World(bootstrap, settings)
        _release_past_worlds()
        _worlds.append(world)
        gpu.reset(settings.gpu, world.gpu_problem)
        set_world(world)
        world.add_set(range(world.size), bootstrap.allgather).bind(global_process_set)
        announce_change()
        if settings.timeline not in ("", "DYNAMIC"):
            start_timeline(settings.timeline, settings.timeline_marks_rounds)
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
    world.stop()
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
