"""Acting on a running job: passing signals on to its ranks, and ending it by degrees."""

import math
import signal

from hvd.launch._job.launcher import STOP_SECONDS, Launcher
from hvd.launch._job.pause import Pause
from hvd.launch._job.signals import ECHO_SECONDS
from hvd.launch._messages import say
from hvd.launch._rank import GRACE_SECONDS, USER_SIGNALS


class Steering:
    """A job is stopped, aborted, and last killed. Only `advance` acts, and never a handler."""

    def __init__(self, launcher: Launcher) -> None:
        self.ending_signal: int | None = None  # the first that we were sent
        self.pause = Pause(launcher.heartbeats, lambda: launcher.carry(signal.SIGTSTP))
        self._launcher = launcher
        self._ranks = launcher.heartbeats
        self._unsent: list[int] = []  # signals for ranks that cannot take them yet
        self._has_sent_ending = False
        self._signalled_at = self._remind_at = math.inf
        self._stop_at = self._abort_at = self._kill_at = math.inf

    def on_signal(self, number: int) -> None:
        if number in (signal.SIGTSTP, signal.SIGCONT):
            self.pause.want(number == signal.SIGTSTP)
        elif number in USER_SIGNALS:
            self._unsent.append(number)
        elif self.ending_signal is None:
            self.ending_signal = number
            self._signalled_at = self.pause.clock()
            self._remind_at = self._signalled_at + GRACE_SECONDS
        elif self.pause.clock() - self._signalled_at > ECHO_SECONDS:
            self.abort_within(0)

    def stop_within(self, seconds: float) -> None:
        self._stop_at = min(self._stop_at, self.pause.clock() + seconds)

    def abort_within(self, seconds: float) -> None:
        self._abort_at = min(self._abort_at, self.pause.clock() + seconds)
        self._remind_at = math.inf

    def advance(self, is_listening: bool = True) -> None:
        """Send whatever has become due. Unless `is_listening`, our output is held up."""
        while self._unsent and self._ranks.have_all_started:
            self._launcher.carry(self._unsent.pop(0))
        if self.ending_signal is not None and not self._has_sent_ending:
            self._has_sent_ending = True
            self._end_by(self.ending_signal)
        self.pause.advance(is_listening)
        if is_listening:
            self._keep_deadlines()

    def _keep_deadlines(self) -> None:
        now = self.pause.clock()
        if now >= self._remind_at:
            self._remind_at = math.inf
            say(f"the ranks were signalled {GRACE_SECONDS:g} s ago. A second signal kills them.")
        if now >= min(self._stop_at, self._abort_at):
            (self._launcher.abort if now >= self._abort_at else self._launcher.stop)()
            self._stop_at = self._abort_at = math.inf
            self._kill_at = min(self._kill_at, now + STOP_SECONDS)
        if now >= self._kill_at:
            self._launcher.kill()

    def _end_by(self, number: int) -> None:
        if number in (signal.SIGHUP, signal.SIGPIPE) or not self._ranks.have_all_started:
            self.abort_within(GRACE_SECONDS)  # nobody may be left to send a second
        self._launcher.end_by(signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)
