"""Running a job to its end: listening to its ranks, and judging how it fares."""

import contextlib
import os
import select
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hvd.launch import _messages, _rank
from hvd.launch._job import output, signals, standard_input
from hvd.launch._job.carriers import CARRIERS
from hvd.launch._job.heartbeats import HeartbeatMonitor
from hvd.launch._job.processes import Tree
from hvd.launch._job.steering import STOP_SECONDS, Steering
from hvd.launch._messages import say
from hvd.launch._mpi import Installation, mpiexec
from hvd.launch._rank import GRACE_SECONDS, Event, Frame
from hvd.launch._spec import JobSpec

# After a failure, the time for other ranks to print their own errors.
_ERROR_SECONDS = 1.0
# After the user's signal, the wait for a reader of our output that takes nothing, such as a pager.
_READER_SECONDS = 2.0
# Shorter than a scheduler's, which leaves time to remove the spare commits.
_ELASTIC_GRACE_SECONDS = 10.0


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
    has_lost_output: bool = False


def run(
    job: JobSpec,
    mpi: Installation,
    owns_process: bool,
    source: standard_input.Source | None = None,
    on_ending: Callable[[int], None] = lambda _: None,
) -> Outcome:
    """Run `job`, with `source` as rank 0's input. If anything is raised, nothing is left running.

    Signals go to the ranks. One that ends the job then goes to `on_ending`, while they may still
    run. Afterwards the caller must die of `Outcome.signal`.
    """
    job = mpiexec.as_placed(job, mpi)
    with tempfile.TemporaryDirectory(prefix="horovodrun-") as scratch:
        return _Monitor(job, mpi, Path(scratch), owns_process, source).run(on_ending)


class _Monitor:
    def __init__(
        self,
        job: JobSpec,
        mpi: Installation,
        scratch: Path,
        owns_process: bool,
        source: standard_input.Source | None,
    ) -> None:
        call = mpiexec.invocation(job, mpi, scratch)
        if job.verbose:
            say(f"using {mpi.library}")
            say(shlex.join([*call.arguments, *job.command]).encode("unicode_escape").decode())
        self._job = job
        self._scratch = scratch
        self._owns_process = owns_process
        self._outcome = Outcome()
        self._waits_for_reader = True
        carriers = CARRIERS[mpi.library.family]
        is_ours = not mpiexec.diverts_output(job)
        relays_input = is_ours and not standard_input.is_diverted(job)
        self._heartbeats = HeartbeatMonitor(job, is_heard=is_ours)
        tag = mpiexec.output_tag(job, mpi)
        self._output = output.Output(job, tag, is_ours, self._on_report, self._write)
        ranks = _rank.Orders(
            job.command,
            os.environ.get("PATH", os.defpath),
            job.size,
            gloo_placement=job.placement if job.as_gloo else (),
            silence_seconds=job.silence_seconds,
            relays_output=is_ours,
            relays_input=relays_input,
            carriers=list(carriers.items()),
        ).command_line()
        if source is not None and job.is_restart:
            source.rewind()
        self._tree = Tree(
            [*call.arguments, *ranks],
            call.env,
            share_stdin=source is not None and source.is_ours,
            pipe_stdin=relays_input,
            death_signal=carriers[signal.SIGKILL],
        )
        self._steering = Steering(job, mpi.library.family, self._tree, self._heartbeats)
        piece_bytes = standard_input.piece_bytes(job, mpi.library.family)
        self._input = standard_input.Pump(source, self._tree.root, piece_bytes)

    def run(self, on_ending: Callable[[int], None]) -> Outcome:
        launcher = self._tree.root
        relay = signals.handled(self._on_signal, signals.for_job(self._owns_process))
        with launcher, contextlib.closing(self._input), relay:
            try:
                self._watch(on_ending)
            except BaseException:
                self._steering.send(signal.SIGTERM)
                with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                    launcher.communicate(timeout=STOP_SECONDS)
                self._tree.kill()
                raise
            # Open MPI's launcher may exit with 0 when it has lost one of its daemons.
            if launcher.returncode == 0 and (hosts := self._heartbeats.unfinished_hosts()):
                self._fail(1, f"mpiexec ended before the ranks on {', '.join(hosts)} had.", delay=0)
            if self._outcome.status or launcher.returncode != 0:
                self._tree.kill()
        self._outcome.status = self._outcome.status or _rank.exit_status(launcher.returncode)
        self._outcome.has_started = self._heartbeats.has_started
        self._outcome.has_lost_output = not self._output.is_complete
        return self._outcome

    def _watch(self, on_ending: Callable[[int], None]) -> None:
        launcher = self._tree.root
        assert launcher.stdout and launcher.stderr
        pipes = {launcher.stdout.fileno(): Event.STDOUT, launcher.stderr.fileno(): Event.STDERR}
        has_told = False
        while True:
            running = launcher.poll() is None
            ready = self._listen(dict.fromkeys(pipes, select.POLLIN), running)
            if not (running or ready):  # a stray descendant may hold the pipes open
                break
            for pipe in ready:
                if pipe not in pipes:
                    self._input.advance()
                elif data := os.read(pipe, 1 << 20):
                    self._output.receive(pipes[pipe], data)
                else:
                    del pipes[pipe]
            self._output.show_overdue()
            if running:
                if self._outcome.status == 0:
                    self._check_heartbeats()
                self._steering.advance()
                if self._outcome.signal is not None and not has_told:
                    has_told = True
                    on_ending(self._outcome.signal)
        self._output.end()

    def _listen(self, pipes: dict[int, int], running: bool) -> list[int]:
        """The descriptors that are ready, after a short wait at most."""
        began, seconds = time.monotonic(), output.LINE_WAIT_SECONDS if running else 0
        if not pipes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._tree.root.wait(seconds)
            seconds = 0
        poll = select.poll()
        for descriptor, events in (pipes | self._input.awaited() if running else pipes).items():
            poll.register(descriptor, events)
        ready = [descriptor for descriptor, _ in poll.poll(1000 * seconds)]
        self._heartbeats.advance(min(time.monotonic() - began, 2 * output.LINE_WAIT_SECONDS))
        return ready

    def _write(self, name: str, data: bytes) -> None:
        try:
            _messages.write(name, data, self._keep_waiting)
        except BrokenPipeError:
            if self._outcome.signal is None and not self._owns_process:
                raise
            if self._outcome.signal is None:  # else Ctrl-C ended the reader too, and ranks may save
                self._on_signal(signal.SIGPIPE, None)

    def _keep_waiting(self, seconds: float) -> bool:
        if seconds > output.LINE_WAIT_SECONDS:
            self._steering.pause.advance(is_listening=False)
        if self._outcome.signal is not None and seconds > _READER_SECONDS:
            self._waits_for_reader = False
        return self._waits_for_reader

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
        elif (rank := self._heartbeats.absent_rank()) is not None:
            cause = (
                f"rank {rank} finished without calling init, where the others wait for it. "
                "Call init on every rank."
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
            if self._heartbeats.have_all_started:  # so that not even SIGKILL leaves it behind
                shutil.rmtree(self._scratch, ignore_errors=True)
            if report.rank == 0:
                self._input.start()
        elif report.event is Event.ALIVE:
            self._heartbeats.note_alive(report.rank)
        elif report.event is Event.IN_INIT:
            self._heartbeats.note_in_init(report.rank)
        elif report.event is Event.TOGGLED:
            self._steering.pause.note_toggled(report.rank)
        elif report.event is Event.TAKEN:
            self._input.note_taken(int(report.body))
        elif report.event is Event.WAITING:
            self._steering.note_waiting_rank()
            if self._outcome.signal is None:  # then the others have had none
                self._steering.stop_within(_ERROR_SECONDS)
        else:
            self._on_end(report)

    def _on_end(self, report: Frame) -> None:
        self._heartbeats.note_ended(report.rank, succeeded=report.event is Event.FINISHED)
        if report.rank == 0:
            self._input.end()
        if report.event is Event.FAILED:
            failure = _failure_in(report)
            self._outcome.failures.append(failure)
            self._fail(failure.status, failure.cause, _ERROR_SECONDS)
        elif report.event is Event.INTERRUPTED:  # the others may now be waiting for it
            grace = _ELASTIC_GRACE_SECONDS if self._job.first_size else GRACE_SECONDS
            self._steering.abort_within(grace)

    def _fail(self, status: int, cause: str, delay: float) -> None:
        if self._outcome.status == 0:
            self._outcome.status, self._outcome.cause = status, cause
            self._steering.stop_within(delay)
            self._tree.note_members()

    def _on_signal(self, number: int, _: object) -> None:
        self._steering.on_signal(number)
        if (ending := self._steering.ending_signal) is not None:
            self._outcome.status, self._outcome.signal = (
                self._outcome.status or 128 + ending,
                ending,
            )


def _failure_in(report: Frame) -> Failure:
    number, _, host = report.body.decode(errors="replace").partition(" ")
    if (code := int(number)) < 0:
        fate = f"was ended by signal {-code} ({signal.strsignal(-code)})"
    else:
        fate = f"exited with status {code}"
    return Failure(report.rank, _rank.exit_status(code), f"rank {report.rank} on {host} {fate}.")
