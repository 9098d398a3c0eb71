"""A job's ranks under mpiexec."""

import contextlib
import os
import select
import shlex
import signal
import subprocess
from collections.abc import Collection
from pathlib import Path

from hvd.launch._job import standard_input
from hvd.launch._job.carriers import CARRIERS
from hvd.launch._job.heartbeats import HeartbeatMonitor
from hvd.launch._job.outlet import Outlet
from hvd.launch._job.output import LINE_WAIT_SECONDS, Output
from hvd.launch._job.processes import Tree
from hvd.launch._messages import say
from hvd.launch._mpi import Family, Installation, mpiexec
from hvd.launch._rank import Event, Orders
from hvd.launch._spec import JobSpec


class MpiLauncher:
    """A `Launcher`. Files that mpiexec needs go in the folder `scratch`."""

    is_fragile = True

    def __init__(
        self, job: JobSpec, mpi: Installation, scratch: Path, source: standard_input.Source | None
    ) -> None:
        call = mpiexec.invocation(job, mpi, scratch)
        if job.verbose:
            say(f"using {mpi.library}")
            say(shlex.join([*call.arguments, *job.command]).encode("unicode_escape").decode())
        self._carriers = CARRIERS[mpi.library.family]
        # Hydra fails the job if it is to signal a host that has finished.
        self._needs_every_host = mpi.library.family is not Family.OPEN_MPI and not job.is_local
        is_ours = not mpiexec.diverts_output(job)
        relays_input = is_ours and not standard_input.is_diverted(job)
        self.heartbeats = HeartbeatMonitor(job, is_heard=is_ours)
        for rank, host in enumerate(job.host_of_each_rank):
            self.heartbeats.expect(rank, host, is_timed=not job.is_local)
        self.output = Output(job, mpiexec.output_tag(job, mpi), is_ours)
        ranks = Orders(
            job.command,
            os.environ.get("PATH", os.defpath),
            job.size,
            # Horovod's elastic scripts can count on Gloo's variables.
            gloo_placement=job.placement if job.first_size else (),
            torch_placement=job.placement if job.torch_env else (),
            silence_seconds=job.silence_seconds,
            relays_output=is_ours,
            relays_input=relays_input,
            carriers=list(self._carriers.items()),
        ).command_line()
        unrelayed = None if source is not None and source.is_ours else subprocess.DEVNULL
        self._tree = Tree()
        self.process = process = self._tree.start(
            [*call.arguments, *ranks],
            call.env,
            stdin=subprocess.PIPE if relays_input else unrelayed,
            death_signal=self._carriers[signal.SIGKILL],
        )
        assert process.stdout and process.stderr
        self.input = Outlet(process.stdin)
        self._pipes = {process.stdout.fileno(): Event.STDOUT, process.stderr.fileno(): Event.STDERR}

    @property
    def is_running(self) -> bool:
        if not self._pipes:  # no event will tell of its end
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(LINE_WAIT_SECONDS)
        if self.process.poll() is None:
            return True
        poll = select.poll()  # a stray descendant may hold the pipes open
        for pipe in self._pipes:
            poll.register(pipe, select.POLLIN)
        return bool(poll.poll(0))

    def awaited(self) -> dict[int, int]:
        return dict.fromkeys(self._pipes, select.POLLIN) | self.input.awaited()

    def advance(self, ready: Collection[int]) -> None:
        self.input.send()
        for pipe in self._pipes.keys() & ready:
            if data := os.read(pipe, 1 << 20):
                self.output.receive(self._pipes[pipe], data)
            else:
                del self._pipes[pipe]
        if self.heartbeats.take_lingering():
            if self._hosts_in_the_way():
                self.abort()
            else:
                self.carry(signal.SIGUSR1)

    def carry(self, number: int) -> None:
        if not (hosts := self._hosts_in_the_way()):
            self.process.send_signal(self._carriers[number])
        elif self.heartbeats.running:
            say(f"the ranks on {hosts[0]} have finished, so mpiexec cannot signal the others.")

    def end_by(self, number: int) -> None:
        self._send(self._carriers[number] if self.heartbeats.have_all_started else number)

    def stop(self) -> None:
        self._send(signal.SIGTERM)

    def abort(self) -> None:
        self._send(self._carriers[signal.SIGKILL])

    def kill(self) -> None:
        self._tree.kill()

    def close(self) -> None:
        with self.process:
            self.input.close()

    def _send(self, number: int) -> None:
        """Signal mpiexec itself, which may then die and leave orphans."""
        self._tree.note_members()
        self.process.send_signal(number)

    def _hosts_in_the_way(self) -> list[str]:
        return self.heartbeats.finished_hosts() if self._needs_every_host else []
