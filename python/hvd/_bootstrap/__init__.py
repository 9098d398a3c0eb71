"""How ranks find each other, and how they reach their launcher."""

from hvd._bootstrap.channel import ELASTIC_VARIABLE, RUN_VARIABLE, Bytes, Caller, Channel, Kind
from hvd._bootstrap.mpi import duplicate, load, unlink_mpich_memory

__all__ = [
    "ELASTIC_VARIABLE",
    "RUN_VARIABLE",
    "Bytes",
    "Caller",
    "Channel",
    "Kind",
    "duplicate",
    "load",
    "unlink_mpich_memory",
]
