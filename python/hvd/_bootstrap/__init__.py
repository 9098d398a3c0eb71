"""How ranks find each other, and how they reach their launcher."""

from hvd._bootstrap import network
from hvd._bootstrap.bootstrap import Bootstrap
from hvd._bootstrap.channel import (
    ELASTIC_VARIABLE,
    RUN_VARIABLE,
    Bytes,
    Caller,
    Message,
    SignedConnection,
)
from hvd._bootstrap.choice import connect, connect_through
from hvd._bootstrap.mpi import MpiBootstrap
from hvd._bootstrap.server import Answer, Silence, serving
from hvd._bootstrap.single import SingleBootstrap
from hvd._bootstrap.tcp import Table, TcpBootstrap, board_key, innermost, this_worker

__all__ = [
    "ELASTIC_VARIABLE",
    "RUN_VARIABLE",
    "Answer",
    "Bootstrap",
    "Bytes",
    "Caller",
    "Message",
    "MpiBootstrap",
    "SignedConnection",
    "Silence",
    "SingleBootstrap",
    "Table",
    "TcpBootstrap",
    "board_key",
    "connect",
    "connect_through",
    "innermost",
    "network",
    "serving",
    "this_worker",
]
