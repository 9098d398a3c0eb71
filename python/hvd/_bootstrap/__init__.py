"""How ranks find each other, and how they reach their launcher."""

from hvd._bootstrap.bootstrap import Bootstrap
from hvd._bootstrap.channel import (
    ELASTIC_VARIABLE,
    RUN_VARIABLE,
    Bytes,
    Caller,
    Message,
    SignedConnection,
)
from hvd._bootstrap.choice import connect
from hvd._bootstrap.mpi import MpiBootstrap
from hvd._bootstrap.single import SingleBootstrap

__all__ = [
    "ELASTIC_VARIABLE",
    "RUN_VARIABLE",
    "Bootstrap",
    "Bytes",
    "Caller",
    "Message",
    "MpiBootstrap",
    "SignedConnection",
    "SingleBootstrap",
    "connect",
]
