"""Ctrl-Z: pausing the ranks and then this process, and resuming them when it is continued."""

import math
import signal
import time
from collections.abc import Callable

from hvd.launch._job.heartbeats import HeartbeatMonitor

# The wait for ranks to say that they have paused. The shell shows no prompt meanwhile.
_ANSWER_SECONDS = 2.0


class Pause:
    """`toggle` pauses the ranks, or resumes them.

    Signals that are pending together count once, so each waits until the last is answered.
    """

    def __init__(self, ranks: HeartbeatMonitor, toggle: Callable[[], None]) -> None:
        self._ranks = ranks
        self._toggle = toggle
        self._is_wanted = False
        self._are_ranks_paused = False  # or will be, once they get the last toggle
        self._unanswered: set[int] = set()
        self._suspend_at = math.inf
        self._paused_seconds = 0.0

    @property
    def is_under_way(self) -> bool:
        return self._is_wanted or self._are_ranks_paused

    def clock(self) -> float:
        """The time, less that of the pauses."""
        return time.monotonic() - self._paused_seconds

    def want(self, is_wanted: bool) -> None:
        self._is_wanted, self._suspend_at = is_wanted, math.inf

    def note_toggled(self, rank: int) -> None:
        self._unanswered.discard(rank)

    def advance(self, is_listening: bool) -> None:
        """Unless `is_listening`, no report can arrive, and none is waited for."""
        self._tell_ranks()
        if not self._is_wanted or (is_listening and not self._ranks.have_all_started):
            return
        self._suspend_at = min(self._suspend_at, self.clock() + _ANSWER_SECONDS)
        if not (is_listening and self._unanswered and self.clock() < self._suspend_at):
            self._suspend()
            self._tell_ranks()

    def _tell_ranks(self) -> None:
        if self._unanswered:
            self._unanswered &= self._ranks.running
        is_due = self._are_ranks_paused != self._is_wanted
        if is_due and self._ranks.have_all_started and not self._unanswered:
            self._are_ranks_paused = not self._are_ranks_paused
            self._unanswered = self._ranks.running
            self._toggle()

    def _suspend(self) -> None:
        began = time.monotonic()
        self.want(False)
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, handler)
        self._paused_seconds += time.monotonic() - began
