"""Running one job to its end."""

from hvd.launch._job import monitor, signals, standard_input
from hvd.launch._job.outcome import Ending, Outcome
from hvd.launch._job.processes import Tree
from hvd.launch._job.server import Channels
from hvd.launch._job.standard_input import Pump, Source
from hvd.launch._job.tcp_launcher import TcpLauncher
from hvd.launch._job.watch import Watch

__all__ = [
    "Channels",
    "Ending",
    "Outcome",
    "Pump",
    "Source",
    "TcpLauncher",
    "Tree",
    "Watch",
    "monitor",
    "signals",
    "standard_input",
]
