"""Which bootstrap a process gets."""

import operator
from collections.abc import Callable
from typing import Any

from hvd._bootstrap import launcher_checks, mpi_library
from hvd._bootstrap.abort import guard_exit_without_mpi
from hvd._bootstrap.bootstrap import Bootstrap
from hvd._bootstrap.mpi import MpiBootstrap
from hvd._bootstrap.single import SingleBootstrap
from hvd._bootstrap.tcp import Launch, TcpBootstrap, find_launch, launch_with
from hvd._common import Settings
from hvd._process_set import check_ranks, is_communicator


def connect(comm: Any, settings: Settings, leave: Callable[[], None]) -> Bootstrap:
    """Find the ranks that `init`'s `comm` names. `leave` may be called ahead of the exit."""
    if is_communicator(comm):
        mpi = mpi_library.load(settings, before_finalize=leave)
        if not comm:
            raise ValueError("init: comm is MPI.COMM_NULL. Call init only on its members.")
        return MpiBootstrap.within(mpi, comm, settings)
    if launch := find_launch():
        return _over_tcp(launch, _members(comm, launch.rank, launch.size), settings, leave)
    mpi = mpi_library.load(settings, before_finalize=leave)
    if mpi is None:
        _members(comm, 0, 1)
        return SingleBootstrap()
    if ranks := _members(comm, mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size):
        return MpiBootstrap.among(mpi, ranks, settings)
    return MpiBootstrap.within(mpi, mpi.COMM_WORLD, settings)


def connect_through(
    store: object, rank: int, size: int, settings: Settings, leave: Callable[[], None]
) -> Bootstrap:
    """Find the ranks that share one of torch's stores, whichever launcher started them."""
    if size == 1:
        return SingleBootstrap()
    guard_exit_without_mpi(leave)
    return TcpBootstrap(launch_with(store, rank, size), (), settings)


def _over_tcp(
    launch: Launch, ranks: list[int], settings: Settings, leave: Callable[[], None]
) -> Bootstrap:
    if launch.rank_0_serves and 0 < len(ranks) < launch.size:
        raise ValueError(
            f"init on rank {launch.rank}: comm={ranks} needs a launcher with a store of its own, "
            "such as torchrun or horovodrun. Or call init on all ranks, and use a process set."
        )
    launcher_checks.claim_place()
    guard_exit_without_mpi(leave)
    return TcpBootstrap(launch, ranks, settings)


def _members(comm: Any, rank: int, size: int) -> list[int]:
    """The ranks that `comm` lists, checked. An empty list stands for all."""
    try:
        ranks = [] if comm is None else [operator.index(member) for member in comm]
    except TypeError:
        raise ValueError(
            f"init: comm is {comm!r}. Pass a list of ranks or an mpi4py communicator."
        ) from None
    if ranks:
        check_ranks("init", ranks, size)
        if rank not in ranks:
            raise ValueError(
                f"init on rank {rank}: it is not in comm={ranks}. Call init only on those ranks, "
                f"or pass comm=[{rank}] here for a job of one."
            )
    return ranks
