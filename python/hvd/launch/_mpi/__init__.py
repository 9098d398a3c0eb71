"""Finding MPI's launcher, and speaking its language."""

from hvd.launch._mpi import installation, mpiexec
from hvd.launch._mpi.installation import Family, Installation
from hvd.launch._mpi.tags import Splitter, Tags

__all__ = ["Family", "Installation", "Splitter", "Tags", "installation", "mpiexec"]
