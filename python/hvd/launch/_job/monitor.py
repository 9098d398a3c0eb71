"""Running a job to its end: relaying output and signals, and ending it when a rank fails."""

import contextlib
import math
import os
import selectors
import shlex
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hvd.launch import _rank
from hvd.launch._job import output, signals
from hvd.launch._job.heartbeats import HeartbeatMonitor
from hvd.launch._job.processes import Tree
from hvd.launch._messages import say
from hvd.launch._mpi import Installation, mpiexec
from hvd.launch._rank import Event, Frame
from hvd.launch._spec import JobSpec

# After a failure, the time for other ranks to print their own errors; then, once they have been
# asked to stop, the time until they are killed.
_ERROR_SECONDS = 1.0
_STOP_SECONDS = 5.0
# After the user's signal, the time for ranks to save their work: what schedulers commonly give.
_SIGNAL_SECONDS = 30.0


class Failure(NamedTuple):
    rank: int
    status: int
    cause: str


@dataclass
class Outcome:
    status: int = 0  # that of the first rank to fail
    cause: str = ""
    signal: int | None = None  # the one that we were sent
    has_started: bool = False  # whether any rank has
    failures: list[Failure] = field(default_factory=list)  # in order of arrival
    silent_hosts: list[str] = field(default_factory=list)


def run(job: JobSpec, mpi: Installation, owns_process: bool) -> Outcome:
    """Run `job`, and leave nothing of it running, whatever is raised meanwhile.

    If `owns_process`, standard input goes to rank 0, and signals to all ranks.
    """
    job = mpiexec.as_placed(job, mpi)
    with tempfile.TemporaryDirectory(prefix="horovodrun-") as scratch:
        call = mpiexec.invocation(job, mpi, Path(scratch))
        if job.verbose:
            say(f"using {mpi.library}")
            say(shlex.join([*call.arguments, *job.command]).encode("unicode_escape").decode())
        return _Monitor(job, call, mpiexec.output_tag(job, mpi), owns_process).run()


class _Monitor:
    def __init__(
        self, job: JobSpec, call: mpiexec.Invocation, tag: str, owns_process: bool
    ) -> None:
        self._job = job
        self._owns_process = owns_process
        self._outcome = Outcome()
        self._stop_at = self._kill_at = self._signalled_at = math.inf
        is_ours = not mpiexec.diverts_output(job)
        self._heartbeats = HeartbeatMonitor(job, is_heard=is_ours)
        self._output = output.Output(job, tag, is_ours, self._on_report)
        ranks = _rank.Orders(
            job.command,
            os.environ.get("PATH", os.defpath),
            job.size,
            gloo_placement=job.placement if job.as_gloo else (),
            silence_seconds=job.silence_seconds,
            relays_output=is_ours,
        ).command_line()
        self._tree = Tree([*call.arguments, *ranks], call.env, share_stdin=owns_process)

    def run(self) -> Outcome:
        launcher = self._tree.root
        relay = signals.handled(self._on_signal) if self._owns_process else contextlib.nullcontext()
        with launcher, relay:
            try:
                self._watch()
            except BaseException:
                self._send(signal.SIGTERM)
                with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                    launcher.communicate(timeout=_STOP_SECONDS)
                self._tree.kill()
                raise
            # Open MPI's launcher may exit with 0 when it has lost one of its daemons.
            if launcher.returncode == 0 and (hosts := self._heartbeats.unfinished_hosts()):
                self._fail(1, f"mpiexec ended before the ranks on {', '.join(hosts)} had.", delay=0)
            if self._outcome.status or launcher.returncode != 0:
                self._tree.kill()
        self._outcome.status = self._outcome.status or _rank.exit_status(launcher.returncode)
        self._outcome.has_started = self._heartbeats.has_started
        return self._outcome

    def _watch(self) -> None:
        launcher = self._tree.root
        assert launcher.stdout and launcher.stderr
        with selectors.DefaultSelector() as pipes:
            pipes.register(launcher.stdout, selectors.EVENT_READ, Event.STDOUT)
            pipes.register(launcher.stderr, selectors.EVENT_READ, Event.STDERR)
            # A stray descendant may hold the pipes open, so their end is not awaited.
            while (running := launcher.poll() is None) or pipes.select(0):
                for pipe in self._listen(pipes):
                    if data := os.read(pipe.fd, 1 << 20):
                        self._output.receive(pipe.data, data)
                    else:
                        pipes.unregister(pipe.fd)
                self._output.show_overdue()
                if running:
                    self._keep_deadlines()
        self._output.end()

    def _listen(self, pipes: selectors.BaseSelector) -> list[selectors.SelectorKey]:
        """The pipes that have something to read, after a short wait at most."""
        began, ready = time.monotonic(), []
        if pipes.get_map():
            ready = [pipe for pipe, _ in pipes.select(output.LINE_WAIT_SECONDS)]
        else:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._tree.root.wait(output.LINE_WAIT_SECONDS)
        self._heartbeats.advance(min(time.monotonic() - began, 2 * output.LINE_WAIT_SECONDS))
        return ready

    def _keep_deadlines(self) -> None:
        if self._outcome.status == 0:
            self._check_heartbeats()
        now = time.monotonic()
        if now >= self._stop_at:
            self._stop_at = math.inf
            self._kill_at = min(self._kill_at, now + _STOP_SECONDS)
            self._send(signal.SIGTERM)
        if now >= self._kill_at:
            self._tree.kill()

    def _check_heartbeats(self) -> None:
        if late := self._heartbeats.late_hosts():
            cause = (
                f"ranks on {', '.join(late)} did not start within {self._job.start_seconds:g} s. "
                "Check that ssh reaches each host without a question, and that each can connect "
                "back to this one. If they are only slow, raise --start-timeout."
            )
            self._fail(1, cause, delay=0)
        elif silent := self._heartbeats.silent_hosts():
            self._outcome.silent_hosts = silent
            cause = (
                f"nothing was heard from {', '.join(silent)} for {self._job.silence_seconds:g} s."
            )
            self._fail(1, cause, delay=0)
        elif (rank := self._heartbeats.take_early_leaver()) is not None:
            say(
                f"rank {rank} finished {self._job.start_seconds:g} s ago, and others are still "
                "running. If it never called init, they will wait in theirs for ever."
            )

    def _on_report(self, report: Frame) -> None:
        if report.event is Event.STARTED:
            self._heartbeats.note_started(report.rank, int(report.body))
        elif report.event is Event.ALIVE:
            self._heartbeats.note_alive(report.rank)
        else:
            self._heartbeats.note_ended(report.rank, succeeded=report.event is Event.FINISHED)
        if report.event is Event.FAILED:
            failure = _failure_in(report)
            self._outcome.failures.append(failure)
            self._fail(failure.status, failure.cause, _ERROR_SECONDS)

    def _fail(self, status: int, cause: str, delay: float) -> None:
        if self._outcome.status == 0:
            self._outcome.status, self._outcome.cause = status, cause
            self._stop_at = time.monotonic() + delay
            self._tree.note_members()

    def _send(self, number: int) -> None:
        self._tree.note_members()
        self._tree.root.send_signal(number)

    def _on_signal(self, number: int, _: object) -> None:
        now = time.monotonic()
        if number in _rank.USER_SIGNALS:
            self._tree.root.send_signal(number)
        elif self._outcome.signal is None:
            self._outcome.status = self._outcome.status or 128 + number
            self._outcome.signal = number
            self._signalled_at = now
            self._kill_at = min(self._kill_at, now + _SIGNAL_SECONDS)
            # Launchers pass on these two, but may just die of the others.
            self._send(signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)
        elif now - self._signalled_at > signals.ECHO_SECONDS:
            self._kill_at = now


def _failure_in(report: Frame) -> Failure:
    number, _, host = report.body.decode(errors="replace").partition(" ")
    if (code := int(number)) < 0:
        fate = f"was ended by signal {-code} ({signal.strsignal(-code)})"
    else:
        fate = f"exited with status {code}"
    return Failure(report.rank, _rank.exit_status(code), f"rank {report.rank} on {host} {fate}.")
