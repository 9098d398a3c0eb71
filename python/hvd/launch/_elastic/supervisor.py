"""An elastic job: one start of all ranks after another, until one succeeds."""

import contextlib
import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hvd._bootstrap import Answer
from hvd.launch._elastic.commit_store import CommitStore
from hvd.launch._elastic.crew import Crew
from hvd.launch._elastic.discovery import Discovery
from hvd.launch._elastic.elasticity import Elasticity
from hvd.launch._elastic.in_place import InPlace
from hvd.launch._elastic.policy import GivingUp, Policy, spelled
from hvd.launch._elastic.pool import Pool
from hvd.launch._elastic.restarting import Restarting
from hvd.launch._hosts import Host
from hvd.launch._job import Outcome, Source, signals
from hvd.launch._messages import say
from hvd.launch._mpi import Installation
from hvd.launch._rank import ENDING_SIGNALS
from hvd.launch._spec import JobSpec

_POLL_SECONDS = 0.1


def run(
    job: JobSpec,
    elasticity: Elasticity,
    mpi: Installation | None,
    owns_process: bool,
    source: Source | None = None,
    services: Mapping[str, Answer] | None = None,
) -> Outcome:
    """Supervise `job`, whose size and hosts are replaced. The rest is as for `monitor.run`."""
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
        policy = Policy(elasticity, pool, store)
        numbers, outcome = itertools.count(), None
        hosts: Sequence[Host] = ()
        # A caller of `horovod.run` would die of these while we wait for hosts, with the commits.
        borrowed = (
            [] if owns_process else [n for n in signals.for_job(False) if n in ENDING_SIGNALS]
        )
        try:
            while outcome is None:
                with signals.handled(signals.Interrupter(), borrowed):
                    now = _next_job(job, policy, hosts)
                if source is not None and now.is_restart:
                    source.rewind()
                start: InPlace | Restarting
                if mpi is None:
                    crew = Crew(now, store, services or {}, numbers)
                    start = InPlace(now, policy, crew, owns_process)
                else:
                    start = Restarting(now, policy, mpi, services or {}, owns_process)
                outcome, hosts = start.run(source), start.placement
        except GivingUp as reason:
            outcome = Outcome(policy.status, f"{reason}{store.hand_over()}", ranks=policy.ranks)
        except signals.Interrupted as interruption:
            outcome = Outcome(128 + interruption.number, signal=interruption.number)
        if outcome.signal is not None:
            store.hand_over_at_signal()
        return outcome


def _next_job(job: JobSpec, policy: Policy, last: Sequence[Host]) -> JobSpec:
    """Waits for enough hosts."""
    while True:
        hosts = policy.placement(last)
        if policy.has_enough(size := sum(host.slots for host in hosts)):
            break
        time.sleep(_POLL_SECONDS)
    if last or job.verbose:
        origin = f"commit {policy.store.progress}" if policy.store.progress else "the start"
        say(f"starting on {spelled(hosts)}" + (f", from {origin}." if last else "."))
    return replace(
        job,
        size=size,
        hosts=hosts,
        variables={**job.variables, "HOROVOD_ELASTIC": "1"},
        silence_seconds=policy.options.silence_seconds,
        first_size=policy.options.first,
        is_restart=bool(last),
    )
