"""Running a job of fixed ranks to its end, which the first failure brings about."""

import contextlib
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from hvd._bootstrap import Answer, Bytes, Message, Table, board_key
from hvd._common import launchers
from hvd.launch import _rank
from hvd.launch._job import standard_input, torch_store
from hvd.launch._job.heartbeats import HeartbeatMonitor
from hvd.launch._job.mpi_launcher import MpiLauncher
from hvd.launch._job.outcome import Outcome
from hvd.launch._job.server import Channels
from hvd.launch._job.standard_input import Pump, Source
from hvd.launch._job.tcp_launcher import TcpLauncher
from hvd.launch._job.watch import ERROR_SECONDS, Watch
from hvd.launch._messages import say
from hvd.launch._mpi import Family, Installation, mpiexec
from hvd.launch._rank import Event
from hvd.launch._spec import JobSpec, silence_seconds

# Open MPI's launcher ends a job itself when a rank fails, and version 4 crashes if it is signalled
# meanwhile. So it is stopped only if it has not ended after this long.
_OPEN_MPI_ABORT_SECONDS = 5.0


def run(
    job: JobSpec,
    mpi: Installation | None,
    owns_process: bool,
    source: Source | None = None,
    services: Mapping[str, Answer] | None = None,
    on_ending: Callable[[int], None] = lambda _: None,
) -> Outcome:
    """Run `job`, over TCP unless there is an `mpi`. `source` is rank 0's input.

    `Channels` describes `services`, and `Watch` what becomes of signals.
    """
    if mpi is None:
        return _over_tcp(torch_store.announce(job), owns_process, source, services or {}, on_ending)
    job = torch_store.announce(mpiexec.as_placed(job, mpi))
    with contextlib.ExitStack() as cleanup:
        channels = cleanup.enter_context(contextlib.closing(Channels(job, services or {})))
        job = replace(job, variables={**job.variables, **channels.invitations(job.placement)})
        scratch = tempfile.TemporaryDirectory(prefix="horovodrun-", ignore_cleanup_errors=True)
        launcher = MpiLauncher(job, mpi, Path(cleanup.enter_context(scratch)), source)
        ranks = launcher.heartbeats
        watch = Watch(job, launcher, owns_process, on_ending)
        pump = Pump(source, launcher.input, 0, standard_input.piece_bytes(job, mpi.library.family))
        with watch.attending():
            while launcher.is_running:
                _advance(watch, pump, ranks, is_open_mpi=mpi.library.family is Family.OPEN_MPI)
                _warn_of_early_leaver(job, watch, ranks)
                if ranks.has_started and ranks.have_all_started:
                    scratch.cleanup()  # or SIGKILL would leave it behind
            if code := launcher.process.returncode:
                watch.fail(_rank.exit_status(code), "")
            # Open MPI's launcher may exit with 0 when it has lost one of its daemons.
            elif hosts := ranks.unfinished_hosts():
                watch.fail(1, f"mpiexec ended before the ranks on {', '.join(hosts)} had.")
    return watch.outcome


def _over_tcp(
    job: JobSpec,
    owns_process: bool,
    source: Source | None,
    services: Mapping[str, Answer],
    on_ending: Callable[[int], None],
) -> Outcome:
    if not job.is_local:
        job = replace(job, silence_seconds=silence_seconds(job.variables))
    launcher, table = TcpLauncher(job), Table()
    meeting_of_all = board_key(0, range(job.size)).encode()

    def store(message: Message, rank: int, body: bytearray) -> Bytes:
        if body.startswith(meeting_of_all):  # a meeting of some ranks needs no others
            launcher.heartbeats.note_in_init(rank)
        return table.answer(message, rank, body)

    watch, hosts = Watch(job, launcher, owns_process, on_ending), job.host_of_each_rank
    channels = Channels(job, {**services, launchers.STORE: store})
    with contextlib.closing(channels), watch.attending():
        invitations = channels.invitations(job.placement)
        for rank, place in enumerate(_rank.places(hosts)):
            for_torch = _rank.as_torchrun(place, job.placement) if job.torch_env else {}
            launcher.add(rank, hosts[rank], place | for_torch | invitations)
        pump = Pump(source, launcher.input, 0)
        while launcher.is_running:
            _advance(watch, pump, launcher.heartbeats, is_open_mpi=False)
    return watch.outcome


def _advance(watch: Watch, pump: Pump, ranks: HeartbeatMonitor, is_open_mpi: bool) -> None:
    # A rank that dies of a signal that we did not send is the cause, except that at an abort Open
    # MPI's mpiexec signals the ranks that are not at fault. Hydra kills them.
    blames_signals = watch.outcome.status == 0 and not is_open_mpi
    delay = _OPEN_MPI_ABORT_SECONDS if is_open_mpi else ERROR_SECONDS
    for ending in watch.advance(pump):
        is_expected = ending.event is Event.INTERRUPTED and not blames_signals
        if ending.event is not Event.FINISHED and not is_expected:
            failure = ending.as_failure(ending.number)
            watch.outcome.failures.append(failure)
            watch.fail(failure.status, failure.cause, delay)
    if watch.outcome.status != 0:
        return
    if late := ranks.late_hosts():
        watch.fail(1, ranks.describe_lateness(late))
    elif silent := ranks.silent_hosts():
        watch.outcome.silent_hosts = silent
        watch.fail(1, ranks.describe_silence(silent))
    elif (rank := ranks.absent_rank()) is not None:
        watch.fail(1, ranks.describe_absence(rank))


def _warn_of_early_leaver(job: JobSpec, watch: Watch, ranks: HeartbeatMonitor) -> None:
    """Open MPI's ranks call init unseen."""
    if watch.outcome.status == 0 and (rank := ranks.take_early_leaver()) is not None:
        say(
            f"rank {rank} finished {job.start_seconds:g} s ago, and others are still "
            "running. If it never called init, they will wait in theirs for ever."
        )
