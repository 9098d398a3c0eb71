"""What makes `fit` save within an epoch.

A clock and a signal are each rank's own. So every rank *votes* in the allreduce that a micro-batch
has anyway, and all act on the outcome at the next step's end.
"""

from time import monotonic

from hvd import _runtime
from hvd.train._loop.termination import Termination


class Triggers:
    def __init__(self, steps: int | None = None, minutes: float | None = None) -> None:
        self.termination = Termination()
        self.ends = False  # all ranks know of a SIGTERM
        self._steps = steps
        self._minutes = minutes
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since, self._is_time = monotonic(), False

    def votes(self) -> tuple[bool, bool]:
        """Whether it is time to save, by rank 0's clock, and whether this rank is to end."""
        is_time = self._minutes is not None and monotonic() - self._since >= 60 * self._minutes
        return is_time and _runtime.rank() == 0, self.termination.is_pending

    def count(self, saves: float, ends: float) -> None:
        """Take the sums of all ranks' votes."""
        self._is_time |= saves > 0
        self.ends |= ends > 0

    def is_due(self, step: int) -> bool:
        return self.ends or self._is_time or (self._steps is not None and step % self._steps == 0)
