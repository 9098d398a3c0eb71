"""Acting on a running job: passing signals on to its ranks, and ending it by degrees."""

import math
import signal

from hvd.launch._job.carriers import CARRIERS
from hvd.launch._job.heartbeats import HeartbeatMonitor
from hvd.launch._job.pause import Pause
from hvd.launch._job.processes import Tree
from hvd.launch._job.signals import ECHO_SECONDS
from hvd.launch._messages import say
from hvd.launch._mpi import Family
from hvd.launch._rank import GRACE_SECONDS, USER_SIGNALS
from hvd.launch._spec import JobSpec

# From asking mpiexec to end the job until all of it is killed.
STOP_SECONDS = 5.0


class Steering:
    """A job is stopped by SIGTERM to mpiexec, aborted by mpiexec's own kill, and last killed."""

    def __init__(self, job: JobSpec, family: Family, tree: Tree, ranks: HeartbeatMonitor) -> None:
        self.ending_signal: int | None = None  # the first that we were sent
        self.pause = Pause(ranks, lambda: self._carry(signal.SIGTSTP))
        self._carriers = CARRIERS[family]
        # Hydra fails the job if it is to signal a host that has finished.
        self._needs_every_host = family is not Family.OPEN_MPI and not job.is_local
        self._tree = tree
        self._ranks = ranks
        self._unsent: list[int] = []  # signals for ranks that cannot take them yet
        self._has_waiting_ranks = False
        self._signalled_at = self._remind_at = math.inf
        self._stop_at = self._abort_at = self._kill_at = math.inf

    def on_signal(self, number: int) -> None:
        if number in (signal.SIGTSTP, signal.SIGCONT):
            self.pause.want(number == signal.SIGTSTP)
        elif number in USER_SIGNALS:
            self._unsent.append(number)
        elif self.ending_signal is None:
            self._end_by(number)
        elif self.pause.clock() - self._signalled_at > ECHO_SECONDS:
            self.abort_within(0)

    def note_waiting_rank(self) -> None:
        """It stays until no rank runs, since at its exit mpiexec would kill the others."""
        self._has_waiting_ranks = True

    def stop_within(self, seconds: float) -> None:
        self._stop_at = min(self._stop_at, self.pause.clock() + seconds)

    def abort_within(self, seconds: float) -> None:
        self._abort_at = min(self._abort_at, self.pause.clock() + seconds)
        self._remind_at = math.inf

    def advance(self) -> None:
        """Send whatever has become due."""
        while self._unsent and self._ranks.have_all_started:
            self._carry(self._unsent.pop(0))
        if self._has_waiting_ranks and not self._ranks.running:
            self._has_waiting_ranks = False
            if self._hosts_in_the_way():
                self.abort_within(0)
            else:
                self._carry(signal.SIGUSR1)
        self.pause.advance(is_listening=True)
        self._keep_deadlines()

    def send(self, number: int) -> None:
        """Signal mpiexec itself, which may then die and leave orphans."""
        self._tree.note_members()
        self._tree.root.send_signal(number)

    def _keep_deadlines(self) -> None:
        now = self.pause.clock()
        if now >= self._remind_at:
            self._remind_at = math.inf
            say(f"the ranks were signalled {GRACE_SECONDS:g} s ago. A second signal kills them.")
        if now >= min(self._stop_at, self._abort_at):
            self.send(self._carriers[signal.SIGKILL] if now >= self._abort_at else signal.SIGTERM)
            self._stop_at = self._abort_at = math.inf
            self._kill_at = min(self._kill_at, now + STOP_SECONDS)
        if now >= self._kill_at:
            self._tree.kill()

    def _end_by(self, number: int) -> None:
        self.ending_signal = number
        self._signalled_at = self.pause.clock()
        self._remind_at = self._signalled_at + GRACE_SECONDS
        passed_on = signal.SIGINT if number == signal.SIGINT else signal.SIGTERM
        has_started = self._ranks.have_all_started
        self.send(self._carriers[passed_on] if has_started else passed_on)
        if number in (signal.SIGHUP, signal.SIGPIPE) or not has_started:
            self.abort_within(GRACE_SECONDS)  # nobody may be left to send a second

    def _carry(self, number: int) -> None:
        if not (hosts := self._hosts_in_the_way()):
            self._tree.root.send_signal(self._carriers[number])
        elif self._ranks.running:
            say(f"the ranks on {hosts[0]} have finished, so mpiexec cannot signal the others.")

    def _hosts_in_the_way(self) -> list[str]:
        return self._ranks.finished_hosts() if self._needs_every_host else []
