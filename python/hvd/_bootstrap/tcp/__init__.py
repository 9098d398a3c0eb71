"""Ranks that no MPI launcher started. They meet in a key-value store, and then talk over TCP."""

from hvd._bootstrap.tcp.bootstrap import TcpBootstrap
from hvd._bootstrap.tcp.launches import Launch, find_launch, launch_with
from hvd._bootstrap.tcp.rendezvous import board_key
from hvd._bootstrap.tcp.stores import Table, innermost
from hvd._bootstrap.tcp.worker import this_worker

__all__ = [
    "Launch",
    "Table",
    "TcpBootstrap",
    "board_key",
    "find_launch",
    "innermost",
    "launch_with",
    "this_worker",
]
