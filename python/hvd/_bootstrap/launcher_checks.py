"""Starts that MPI would end with an error of its own, or that would leave each rank alone."""

import functools
import os
from typing import Any

from hvd._common import launchers

_USE_ITS_OWN = "Start the job with horovodrun, or with that library's own mpiexec."


@functools.cache
def claim_place() -> None:
    """Take this rank's place, and tell its children, which inherit its variables, that it has.

    A child stays in its parent's process group, and launchers give each rank a new one.
    """
    if not _has_place():
        return
    if os.environ.get(launchers.CLAIM) == str(os.getpgrp()):
        raise RuntimeError(
            "init: this process is a child of a rank, and no part of the job. A loader's spawned "
            'worker imports the script again, so call init under `if __name__ == "__main__":`. '
            "For a job of its own, start the child with horovodrun."
        )
    os.environ[launchers.CLAIM] = str(os.getpgrp())


def keep_mpich_from_pmix(mpi: Any) -> None:
    """Before MPI starts: from 4.3, an MPICH built without PMIx aborts at the sight of it."""
    build, (_, version) = mpi.Get_library_version().lower(), mpi.get_vendor()
    aborts = build.startswith("mpich version") and version >= (4, 3) and "pmix" not in build
    if not aborts or "PMIX_NAMESPACE" not in os.environ:
        return
    if launchers.HYDRA.local_rank in os.environ:  # its own mpiexec, within a step of srun's
        os.environ.setdefault("MPIR_CVAR_PMI_VERSION", "1")
        return
    if launchers.OPEN_MPI.size in os.environ:
        launcher, mend = "Open MPI's mpirun", f"{_USE_ITS_OWN} Or `pip uninstall mpich`."
    else:
        launcher, mend = "a PMIx launcher", f"Give srun --mpi=pmi2. Or: {_USE_ITS_OWN}"
    raise RuntimeError(
        f"init: {launcher} started this process (PMIX_NAMESPACE is set), but the library that "
        f"mpi4py loads is MPICH, built without PMIx. {mend}"
    )


def refuse_lone_rank(library: str | None, failure: Exception | None = None) -> None:
    """This process is alone in `library`, or could load none. Refuse if several were started."""
    if not (job := launchers.announced_job()):
        return
    variable, size = job
    if variable == launchers.TORCHRUN.size:
        problem = (
            "they cannot meet. Set MASTER_ADDR and MASTER_PORT, as torchrun does, and give init no "
            "communicator."
        )
    elif variable == launchers.GLOO.size or launchers.STORE in os.environ:
        problem = "not with MPI. Start the job with horovodrun --mpi."
    elif library is None:
        problem = (
            f"no MPI library could be loaded ({failure}). Load your cluster's MPI, or run "
            "`pip install mpich`."
        )
    elif variable == launchers.SLURM.size:
        problem = (
            f"{library} sees this process alone. Give srun --mpi=pmix for Open MPI, or --mpi=pmi2 "
            "for MPICH."
        )
    else:
        problem = (
            f"{library} sees this process alone, so the launcher belongs to another MPI. "
            f"{_USE_ITS_OWN}"
        )
    raise RuntimeError(
        f"init: the launcher started {size} ranks ({variable}), but {problem} If each is meant to "
        f"work alone, unset {variable}."
    )


def _has_place() -> bool:
    names = *launchers.CONNECTIONS, launchers.STORE
    has_peers = launchers.is_under_torchrun() and os.environ[launchers.TORCHRUN.size] != "1"
    return has_peers or any(name in os.environ for name in names)
