"""Which bootstrap a process gets."""

import operator
from collections.abc import Callable
from typing import Any

from hvd._bootstrap import mpi_library
from hvd._bootstrap.bootstrap import Bootstrap
from hvd._bootstrap.mpi import MpiBootstrap
from hvd._bootstrap.single import SingleBootstrap
from hvd._common import Settings
from hvd._process_set import check_ranks, is_communicator


def connect(comm: Any, settings: Settings, leave: Callable[[], None]) -> Bootstrap:
    """Find the ranks that `init`'s `comm` names. `leave` is called if the program ends MPI."""
    mpi = mpi_library.load(settings, before_finalize=leave)
    if is_communicator(comm):
        if not comm:
            raise ValueError("init: comm is MPI.COMM_NULL. Call init only on its members.")
        return MpiBootstrap.within(mpi, comm, settings)
    try:
        ranks = [] if comm is None else [operator.index(rank) for rank in comm]
    except TypeError:
        raise ValueError(
            f"init: comm is {comm!r}. Pass a list of ranks or an mpi4py communicator."
        ) from None
    if ranks:
        check_ranks("init", ranks, mpi.COMM_WORLD.size if mpi else 1)
    if mpi is None:
        return SingleBootstrap()
    if ranks:
        return MpiBootstrap.among(mpi, ranks, settings)
    return MpiBootstrap.within(mpi, mpi.COMM_WORLD, settings)
