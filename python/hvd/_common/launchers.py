"""The variables in which each launcher tells a process its place in the job.

It imports only the standard library, since horovodrun's rank process has no site-packages.
"""

import os
from typing import NamedTuple


class Variables(NamedTuple):
    """What one launcher calls each fact; None where it does not state that."""

    rank: str
    size: str
    local_rank: str
    local_size: str | None


OPEN_MPI = Variables(
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
)
# The launcher of MPICH and Intel MPI. With -pmi-port, it has another name for the rank.
HYDRA = Variables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
HYDRA_BY_PORT = HYDRA._replace(rank="PMI_ID")
# Not SLURM_NTASKS, which a batch script has too.
SLURM = Variables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", None)
GLOO = Variables("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE")

MPIEXEC = (OPEN_MPI, HYDRA, HYDRA_BY_PORT)
ALL = (*MPIEXEC, SLURM, GLOO)


def announced_job() -> tuple[str, int] | None:
    """If a launcher says that it started several ranks: the variable that says so, and how many."""
    for launcher in ALL:
        size = os.environ.get(launcher.size, "")
        if size.isdecimal() and int(size) > 1:
            return launcher.size, int(size)
    return None


def rank_and_size(*launchers: Variables) -> tuple[int, int] | None:
    """As the first of `launchers` that states both has them."""
    for launcher in launchers:
        if launcher.rank in os.environ and launcher.size in os.environ:
            return int(os.environ[launcher.rank]), int(os.environ[launcher.size])
    return None
