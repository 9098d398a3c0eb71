"""Running one job to its end."""

from hvd.launch._job import monitor, signals, standard_input
from hvd.launch._job.monitor import Outcome
from hvd.launch._job.processes import Tree
from hvd.launch._job.server import serving

__all__ = ["Outcome", "Tree", "monitor", "serving", "signals", "standard_input"]
