"""Finding MPI's launcher, and speaking its language."""

from hvd.launch._mpi import installation, mpiexec
from hvd.launch._mpi.installation import Family, Installation

__all__ = ["Family", "Installation", "installation", "mpiexec"]
