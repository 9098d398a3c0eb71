"""An elastic job: one MPI job after another, on the hosts that there are, until one succeeds."""

import contextlib
import math
import pickle
import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from hvd._bootstrap import ELASTIC_VARIABLE, Bytes, Message
from hvd.elastic._commits import HOLDINGS
from hvd.launch import _job
from hvd.launch._elastic import host_probes, root_cause
from hvd.launch._elastic.commit_store import CommitStore
from hvd.launch._elastic.discovery import Discovery
from hvd.launch._elastic.elasticity import Elasticity
from hvd.launch._elastic.pool import Pool
from hvd.launch._hosts import Host
from hvd.launch._job import Outcome, signals
from hvd.launch._messages import say
from hvd.launch._mpi import Installation, mpiexec
from hvd.launch._spec import JobSpec

# After this many errors with no commit between them, the program is at fault, and not its hosts.
_MOST_FRUITLESS_ERRORS = 5
_POLL_SECONDS = 0.1


class _GivingUp(Exception):
    """Holds the reason."""


def run(
    job: JobSpec,
    elasticity: Elasticity,
    mpi: Installation,
    attempt: Callable[..., Outcome],
    owns_process: bool,
) -> Outcome:
    """Supervise `job`, whose size and hosts are replaced.

    `attempt(job, on_ending=...)` runs one MPI job to its end, as `monitor.run` does.
    """
    store = CommitStore()
    with contextlib.ExitStack() as cleanup:
        if owns_process:
            cleanup.enter_context(signals.handled(signals.Interrupter()))
        store.claim(cleanup)
        cleanup.callback(store.remove_spares, job, mpi)
        if elasticity.script is None:
            pool = Pool(lambda: elasticity.hosts, elasticity.cooldown)
        else:
            discovery = Discovery(elasticity.script, elasticity.slots_per_host)
            cleanup.callback(discovery.close)
            pool = Pool(lambda: discovery.hosts, elasticity.cooldown)
        try:
            outcome = _Supervisor(job, elasticity, mpi, pool, store).run(attempt)
        except signals.Interrupted as interruption:
            outcome = Outcome(128 + interruption.number, signal=interruption.number)
        if outcome.signal is not None:
            _hand_over(store, outcome.signal)
        return outcome


def _hand_over(store: CommitStore, number: int) -> None:
    # Ctrl-C says that the work is unwanted. Other signals come from a scheduler or a shutdown.
    if number != signal.SIGINT and (advice := store.hand_over()):
        say(f"the job was told to stop.{advice}")


class _Supervisor:
    def __init__(
        self,
        job: JobSpec,
        elasticity: Elasticity,
        mpi: Installation,
        pool: Pool,
        store: CommitStore,
    ) -> None:
        self._template = replace(
            job,
            variables={**job.variables, "HOROVOD_ELASTIC": "1"},
            as_gloo=True,  # Horovod's elastic scripts can count on Gloo's variables
            first_size=elasticity.first,
            silence_seconds=elasticity.silence_seconds,
        )
        self._elasticity = elasticity
        self._mpi = mpi
        self._pool = pool
        self._store = store
        self._restarts = 0
        self._fruitless_errors = 0
        self._progress = 0  # as of the last failure
        # Of the MPI job that is running, or that ran last:
        self._placement: Sequence[Host] = []
        self._reports: dict[int, Message] = {}
        self._is_resizing = False
        self._ending_signal: int | None = None

    def run(self, attempt: Callable[..., Outcome]) -> Outcome:
        outcome = Outcome()
        try:
            while True:
                job = self._next_job()
                self._placement, self._reports, self._is_resizing = job.placement, {}, False
                with _job.serving(job, self._answer) as secret:
                    variables = {ELASTIC_VARIABLE: secret, **self._store.variables_for(job)}
                    informed = replace(job, variables={**job.variables, **variables})
                    outcome = attempt(informed, on_ending=self._on_ending)
                if outcome.signal is not None:
                    return outcome
                if self._is_resizing:
                    say("the hosts have changed.")
                    outcome = Outcome()
                elif outcome.status != 0 or Message.SECONDARY_FAILURE in self._reports.values():
                    self._deal_with_failure(job, outcome)
                else:
                    return outcome
                self._count_restart()
        except _GivingUp as reason:
            return Outcome(outcome.status or 1, f"{reason}{self._store.hand_over()}")

    def _on_ending(self, number: int) -> None:
        """Ranks may catch the signal and go on, until a scheduler kills them and us."""
        if not self._store.is_in_users_folder:
            self._ending_signal = number
            _hand_over(self._store, number)

    def _answer(self, message: Message, subject: int, body: bytearray) -> Bytes:
        if message is Message.KEEP:
            self._store.keep(subject, body)
            if self._ending_signal is not None:
                _hand_over(self._store, self._ending_signal)
        elif message is Message.RECALL:
            if body == HOLDINGS:
                return pickle.dumps(self._store.holdings())
            return self._store.recall(subject)
        elif message is Message.NEWS:
            return b"changed" if dict(self._best_placement()) != dict(self._placement) else b""
        elif message is Message.RESIZE:
            self._is_resizing = True
        else:
            self._reports.setdefault(subject, message)
        return b""

    def _best_placement(self) -> list[Host]:
        return self._pool.placement(self._elasticity.most, self._placement)

    def _next_job(self) -> JobSpec:
        hosts = self._await_hosts()
        size = sum(host.slots for host in hosts)
        job = replace(self._template, size=size, hosts=hosts, is_restart=self._restarts > 0)
        if self._restarts or job.verbose:
            where = ",".join(f"{name}:{ranks}" for name, ranks in hosts)
            origin = f"commit {self._store.progress}" if self._store.progress else "the start"
            say(f"starting on {where}" + (f", from {origin}." if self._restarts else "."))
        return mpiexec.as_placed(job, self._mpi)

    def _await_hosts(self) -> list[Host]:
        options = self._elasticity
        needed = options.least if self._restarts else options.first
        deadline, announced = time.monotonic() + options.wait_seconds, False
        while True:
            hosts = self._best_placement()
            if (slots := sum(host.slots for host in hosts)) >= needed:
                return hosts
            shortage = f"the job needs {needed} slots, and has {slots}."
            if options.script is None and self._pool.slots_in_prospect() < needed:
                raise _GivingUp(f"{shortage} To try hosts again, give a cooldown range.")
            if time.monotonic() > deadline:
                raise _GivingUp(f"{shortage} No more came within {options.wait_seconds:g} s.")
            if not announced:
                announced = True
                say(f"{shortage} Waiting up to {options.wait_seconds:g} s for more.")
            time.sleep(_POLL_SECONDS)

    def _deal_with_failure(self, job: JobSpec, outcome: Outcome) -> None:
        cause = root_cause.find(
            job,
            outcome,
            self._reports,
            lambda names: host_probes.unreached(names, ["true"], job, self._mpi, job.start_seconds),
        )
        spans = {name: self._pool.exclude(name) for name in cause.hosts}
        notes = [
            f"Excluding {n}{f' for {s:g} s' if s < math.inf else ''}." for n, s in spans.items()
        ]
        say(" ".join([cause.description, *notes]))

        if self._store.progress > self._progress:
            self._progress, self._fruitless_errors = self._store.progress, 0
        self._fruitless_errors += cause.is_error
        if self._fruitless_errors >= _MOST_FRUITLESS_ERRORS:
            raise _GivingUp(f"the job has failed {self._fruitless_errors} times without a commit.")
        if cause.is_everywhere and self._elasticity.cooldown is None and not self._has_new_host():
            raise _GivingUp("the job failed on every host.")

    def _has_new_host(self) -> bool:
        usable = self._pool.placement(sys.maxsize, ())
        return bool(dict(usable).keys() - dict(self._placement).keys())

    def _count_restart(self) -> None:
        if self._restarts >= self._elasticity.reset_limit:
            raise _GivingUp(f"the job has reached its reset limit of {self._restarts}.")
        self._restarts += 1
