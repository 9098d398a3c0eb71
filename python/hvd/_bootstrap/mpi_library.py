"""Finding and starting MPI through mpi4py, and handing it to the core."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from hvd import _core
from hvd._bootstrap import arrivals, launcher_checks
from hvd._bootstrap.abort import abort_on_failure
from hvd._common import Settings

_started = False


def load(settings: Settings, before_finalize: Callable[[], None]) -> Any:
    """The `mpi4py.MPI` module with MPI running, or None for a lone process with no MPI library."""
    import mpi4py

    global _started
    ours = "mpi4py.MPI" not in sys.modules
    if ours:
        # mpi4py would finalise whatever the exit status, and a failed rank would wait there.
        mpi4py.rc.initialize = mpi4py.rc.finalize = False
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        launcher_checks.refuse_lone_rank(None, error)
        return None

    if MPI.Is_finalized():
        raise RuntimeError("init: MPI has been finalised. Leave MPI.Finalize() to the very end.")
    if not MPI.Is_initialized():
        launcher_checks.keep_mpich_from_pmix(MPI)
        launcher_checks.claim_place()
        # The caller and the progress thread take turns at MPI, so no lower level will do.
        takes_turns = settings.single_threaded_mpi or mpi4py.rc.thread_level != "multiple"
        _initialize(MPI, MPI.THREAD_SERIALIZED if takes_turns else MPI.THREAD_MULTIPLE, settings)
        ours = True
    if not _started:
        _started = True
        launcher_checks.claim_place()
        _bind(MPI)
        _guard_exit(MPI, finalize=ours)
        # MPI_Finalize deletes this attribute first, so a script that finalises stops us in time.
        key = MPI.Comm.Create_keyval(delete_fn=lambda *_: before_finalize())
        MPI.COMM_SELF.Set_attr(key, True)
    if MPI.COMM_WORLD.size == 1:
        launcher_checks.refuse_lone_rank(MPI.get_vendor()[0])
    return MPI


def _initialize(mpi: Any, level: int, settings: Settings) -> None:
    """`MPI.Init_thread`, but without the GIL, since it waits for every rank."""
    profiler = ctypes.CDLL(None)  # whose preloaded wrapper comes first
    library = profiler if hasattr(profiler, "MPI_Init_thread") else ctypes.CDLL(mpi.__file__)
    with arrivals.reported(settings):
        if code := library.MPI_Init_thread(None, None, level, ctypes.byref(ctypes.c_int())):
            raise RuntimeError(f"init: MPI failed to start, with error code {code}.")
    for comm in mpi.COMM_SELF, mpi.COMM_WORLD:
        comm.Set_errhandler(mpi.ERRORS_RETURN)


def _bind(mpi: Any) -> None:
    _core.mpi.bind(
        extension=mpi.__file__,
        world=mpi.COMM_WORLD.handle,
        byte=mpi.BYTE.handle,
        any_source=mpi.ANY_SOURCE,
        highest_tag=mpi.COMM_WORLD.Get_attr(mpi.TAG_UB),
        thread_safe=mpi.Query_thread() == mpi.THREAD_MULTIPLE,
    )


def _guard_exit(mpi: Any, *, finalize: bool) -> None:
    everyone = mpi.COMM_WORLD
    if finalize:
        _core.mpi.finalize_at_exit()
    else:
        _core.await_departures_as_python_ends()  # mpi4py finalises in a like hook, which runs later
    _core.guard_exit(_core.mpi.transport(everyone.handle, everyone.rank, everyone.size))
    if everyone.size > 1:
        abort_on_failure(watch_sys_exit=not finalize)
