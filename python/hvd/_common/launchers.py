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
TORCHRUN = Variables("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")

MPIEXEC = (OPEN_MPI, HYDRA, HYDRA_BY_PORT)
# A job may be started from within another. The likelier to be the inner one comes first.
ALL = (*MPIEXEC, GLOO, TORCHRUN, SLURM)

CONNECTIONS = ("PMI_FD", "PMI_PORT", "PMIX_NAMESPACE")  # how MPI finds its launcher
CLAIM = "HVD_RANK_GROUP"  # the process group of the rank that has used that connection
TORCHRUN_ID = "TORCHELASTIC_RUN_ID"
TORCHRUN_STORE = ("MASTER_ADDR", "MASTER_PORT")

# Our own launchers' jobs over TCP, whose ranks also get GLOO's variables:
STORE = "HVD_STORE"  # the invitation to the launcher's store
HOST = "HOROVOD_HOSTNAME"  # ranks that differ in this count as on different hosts
WORKER = "HVD_WORKER"  # in an elastic job, a number that the process keeps as its rank changes


def announced_job() -> tuple[str, int] | None:
    """If the innermost launcher started several ranks: the variable that says so, and how many."""
    for launcher in (TORCHRUN,) if TORCHRUN_ID in os.environ else ALL:
        size = os.environ.get(launcher.size, "")
        # Batch scripts export WORLD_SIZE for the commands to come.
        if size.isdecimal() and (launcher != TORCHRUN or launcher.rank in os.environ):
            return (launcher.size, int(size)) if int(size) > 1 else None
    return None


def is_under_torchrun() -> bool:
    """Whether the innermost launcher is torchrun, or one without MPI that sets its variables."""
    names = TORCHRUN.rank, TORCHRUN.size, *TORCHRUN_STORE
    if not all(os.environ.get(name) for name in names):
        return False
    if TORCHRUN_ID in os.environ:
        return True
    # srun offers MPI to any step, such as one that only starts a launcher on each host.
    tasks = os.environ.get(HYDRA.size) or os.environ.get(SLURM.size)
    has_mpi = tasks in (None, os.environ[TORCHRUN.size]) and any(map(os.getenv, CONNECTIONS))
    return not (STORE in os.environ or is_under_mpiexec() or has_mpi)


def is_under_mpiexec() -> bool:
    """Not by the rank's variable, which srun may set too."""
    return any(launcher.local_rank in os.environ for launcher in MPIEXEC)


def rank_and_size(*launchers: Variables) -> tuple[int, int] | None:
    """As the first of `launchers` that states both has them."""
    for launcher in launchers:
        if launcher.rank in os.environ and launcher.size in os.environ:
            return int(os.environ[launcher.rank]), int(os.environ[launcher.size])
    return None
