"""`init` and `shutdown`."""

import atexit
import operator
import os
import secrets
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hvd import _core
from hvd._arrays import gpu
from hvd._bootstrap import duplicate, load, unlink_mpich_memory
from hvd._collectives import handles
from hvd._common import Settings, explain, read, set_rank
from hvd._process_set import ProcessSet, global_process_set, is_communicator
from hvd._runtime import timeline
from hvd._runtime import world as _world
from hvd._runtime.process_sets import (
    bind,
    check_agreed,
    check_ranks,
    clear,
    create,
    exchange,
    exists,
)
from hvd._runtime.shared_memory import Allgather
from hvd._runtime.world import World
from hvd.exceptions import HorovodInternalError

if TYPE_CHECKING:
    from mpi4py import MPI

# With their communicators: the current world, and past ones that some rank has yet to leave.
_worlds: list[tuple[_core.World, Any]] = []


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
    if _world.current is None:
        _start(comm)
    if sets:
        _register(sets)


def shutdown() -> None:
    """Stop hvd on this rank. What it has pending fails, and so does what others await from it.

    MPI keeps running, so `init` may follow.
    """
    world = _world.current
    if world is not None:
        _stop()
        world.core.leave()


def restart() -> None:
    """`shutdown`, then `init` among the same ranks."""
    ours, given = _worlds[-1][1] if _worlds else None, global_process_set.mpi_comm
    shutdown()
    _start(ours)
    global_process_set.mpi_comm = given


# At exit the core says the goodbye, once it knows that this rank has not failed. Otherwise the
# others' complaints about its leaving would bury the cause.
@atexit.register
def _stop_at_exit() -> None:
    _stop()
    handles.clear()


def _stop() -> None:
    world, _world.current = _world.current, None
    if world is not None:
        clear()
        set_rank(None)
        world.core.stop()


def _start(comm: object) -> None:
    if _worlds and _core.is_forked_child():
        raise HorovodInternalError(
            "init: this process was forked from a rank, and cannot use its parent's MPI. Start it "
            "with multiprocessing's 'spawn' method."
        )
    settings = read()
    _core.use_vector_path(settings.vector_path)
    mpi = load(settings.single_threaded_mpi, before_finalize=_before_finalize)
    ours = _communicator(mpi, comm, settings)
    allgather: Allgather = ours.allgather if ours else lambda value: [value]
    rank, host = (ours.rank, _first_on_host(mpi, ours)) if ours else (0, 0)

    tokens, places, commons = zip(
        *allgather((secrets.token_hex(12), (host, settings.host), settings.common())), strict=True
    )
    if ours is not None and ours.size == mpi.COMM_WORLD.size:
        unlink_mpich_memory()
    _check_common(rank, commons)
    first_ranks: dict[object, int] = {}
    hosts = tuple(first_ranks.setdefault(place, index) for index, place in enumerate(places))

    core = _core.World(ours.handle if ours else 0, rank, len(hosts), settings)
    _release_past_worlds()
    _worlds.append((core, ours))
    threads = mpi is not None and mpi.Query_thread() == mpi.THREAD_MULTIPLE
    _world.current = World(core, settings, rank, hosts, tokens[0], mpi is not None, threads)
    set_rank(rank)
    gpu.enabled = settings.gpu != "off"
    try:
        _open(settings, len(hosts), allgather)
    except BaseException:
        shutdown()
        raise
    if is_communicator(comm):
        global_process_set.mpi_comm = comm  # type: ignore[assignment]


def _open(settings: Settings, size: int, allgather: Allgather) -> None:
    create(range(size), allgather)
    bind(global_process_set, range(size))
    if settings.timeline not in ("", "DYNAMIC"):
        timeline.start_timeline(settings.timeline, settings.timeline_marks_rounds)


def _before_finalize() -> None:
    shutdown()
    _core.await_departures()


def _communicator(mpi: Any, comm: Any, settings: Settings) -> "MPI.Comm | None":
    """A communicator for hvd's own messages, among the ranks that `comm` names."""
    if is_communicator(comm):
        if not comm:
            raise ValueError("init: comm is MPI.COMM_NULL. Call init only on its members.")
        return duplicate(comm, settings)  # type: ignore[no-any-return]
    try:
        ranks = [] if comm is None else [operator.index(rank) for rank in comm]
    except TypeError:
        raise ValueError(
            f"init: comm is {comm!r}. Pass a list of ranks or an mpi4py communicator."
        ) from None
    if ranks:
        check_ranks("init", ranks, mpi.COMM_WORLD.size if mpi else 1)
    if mpi is None:
        return None
    everyone: MPI.Intracomm = mpi.COMM_WORLD
    if not ranks:
        return duplicate(everyone, settings)  # type: ignore[no-any-return]
    if everyone.rank not in ranks:
        warnings.warn(
            f"init: rank {everyone.rank} is not in comm={ranks}, so it is a job of its own.",
            stacklevel=4,
        )
        ranks = [everyone.rank]
    return everyone.Create_group(everyone.group.Incl(ranks))


def _first_on_host(mpi: Any, comm: "MPI.Comm") -> int:
    neighbours = comm.Split_type(mpi.COMM_TYPE_SHARED)
    first: int = neighbours.bcast(comm.rank)
    neighbours.Free()
    return first


def _release_past_worlds() -> None:
    for core, comm in list(_worlds):
        if core.all_have_left():
            _worlds.remove((core, comm))
            # MPI would hand a message that nobody received to the next communicator of that id.
            if comm is not None and core.ended_cleanly():
                comm.Free()


def _check_common(rank: int, commons: Sequence[dict[str, object]]) -> None:
    for other, common in enumerate(commons):
        for variable, value in common.items():
            if value != commons[0][variable]:
                raise ValueError(
                    f"init on rank {rank}: {variable} is {commons[0][variable]} on rank 0 and "
                    f"{value} on rank {other}. Set it alike on all ranks (mpirun -x {variable})."
                )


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


def _register(sets: list[ProcessSet]) -> None:
    """Register `init`'s sets in Horovod's order: those made from communicators come first."""
    sets = sorted(sets, key=lambda s: s.mpi_comm is None)
    size = _world.size()
    mine = [_members(process_set) for process_set in sets]
    outline = ["a communicator" if s.mpi_comm is not None else s.ranks for s in sets]
    outlines, everyones = zip(*exchange((outline, mine)), strict=True)
    check_agreed("init", outlines)

    # A split communicator stands for several sets: one for each group that some rank passed.
    for groups in zip(*everyones, strict=True):
        for ranks in sorted(set(groups) - {None}):
            check_ranks("init", ranks, size)
            if not exists(ranks):
                create(ranks, exchange)

    seen: set[tuple[int, ...]] = {tuple(range(size))}
    repeated = None
    for process_set, ranks in zip(sets, mine, strict=True):
        if ranks in seen:
            repeated = ranks
        elif ranks is not None:
            seen.add(ranks)
            bind(process_set, ranks)
    if repeated:
        problem = f"the set of ranks {list(repeated)} is the global set or listed twice. Drop it."
        raise ValueError(explain("init", problem))


def _members(process_set: ProcessSet) -> tuple[int, ...] | None:
    """The set's ranks as this rank knows them; None for a communicator that leaves it out."""
    if process_set.mpi_comm is None:
        return tuple(process_set.ranks or ())
    if not process_set.mpi_comm:
        return None
    job = _worlds[-1][1].group
    return tuple(sorted(process_set.mpi_comm.group.Translate_ranks(None, job)))
