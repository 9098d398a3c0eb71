"""One start of an elastic job over TCP, which lasts for as long as any worker survives."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from hvd._bootstrap import Answer
from hvd.launch._elastic import root_cause
from hvd.launch._elastic.crew import Crew
from hvd.launch._elastic.policy import GivingUp, Policy, spelled
from hvd.launch._elastic.roster import Evidence, Worker, hosts_of
from hvd.launch._hosts import Host
from hvd.launch._job import Ending, Outcome, Pump, Source, Watch
from hvd.launch._messages import say
from hvd.launch._rank import Event
from hvd.launch._spec import JobSpec

# How long a newcomer that is ready waits for the others, to spare the job a reset for each.
_GATHERING_SECONDS = 10.0


class InPlace:
    def __init__(self, job: JobSpec, policy: Policy, numbers: Iterator[int]) -> None:
        """`numbers` are for the workers."""
        self.placement = job.placement
        self._job = job
        self._policy = policy
        self._numbers = numbers
        self._resets_at_start = policy.resets
        self._finishers: list[Worker] = []
        self._is_judged = False  # the end of this generation
        self._starts_again = False
        self._gathered_at = self._remind_at = self._abandon_at = math.inf

    def run(
        self, owns_process: bool, source: Source | None, services: Mapping[str, Answer]
    ) -> Outcome | None:
        """None if all ranks are to start again."""
        store = self._policy.store
        self._crew = crew = Crew(self._job, store, services, self._numbers)
        self._roster, self._ranks = crew.roster, crew.launcher.heartbeats
        self._watch = watch = Watch(self._job, crew.launcher, owns_process, store.on_ending)
        with contextlib.closing(crew), watch.attending():
            with crew.turn:
                crew.start(self._roster.members)
            pump = Pump(source, crew.launcher.input, self._roster.members[0].number)
            while crew.launcher.is_running:
                endings = watch.advance(pump, crew.alarm)
                with crew.turn:
                    crew.advance()
                    self._advance(endings)
        last = [*self._finishers, *self._roster.members]
        self._policy.ranks = watch.outcome.ranks = {worker.number: worker.rank for worker in last}
        if self._starts_again and watch.outcome.signal is None:
            return None
        return watch.outcome

    def _advance(self, endings: list[Ending]) -> None:
        if self._watch.outcome.status != 0:  # the job is ending, and gives out no more places
            self._crew.dismiss(w for w in self._roster.workers.values() if w.is_waiting)
            return
        try:
            if self._crew.is_resizing and not self._starts_again:
                self._resize()
            for ending in endings:
                self._on_ending(ending)
            self._check_heartbeats()
            if not (self._starts_again or self._watch.steering.pause.is_under_way):
                self._steer()
        except GivingUp as reason:
            self._starts_again = False
            self._watch.fail(self._policy.status, f"{reason}{self._policy.store.hand_over()}")

    def _resize(self) -> None:
        has_newcomers = any(0 < w.joined == self._roster.generation for w in self._roster.members)
        if has_newcomers:  # who wait for the others in vain. Their coming has been counted.
            self._crew.kill(
                w for w in self._roster.survivors if w.joined == self._roster.generation
            )
        elif not self._is_judged:
            self._policy.note_change_of_hosts()
            self._policy.count_reset()
        self._start_again()

    def _start_again(self) -> None:
        self._starts_again = True
        self._crew.dismiss(self._roster.workers.values())

    def _on_ending(self, ending: Ending) -> None:
        if (worker := self._roster.workers.get(ending.number)) is None:
            return
        self._roster.remove(worker)
        failure, evidence = ending.as_failure(worker.rank), self._roster.evidence
        if ending.event is Event.FINISHED:
            self._finishers.append(worker)
            self._crew.dismiss(self._roster.newcomers)
        elif worker not in self._roster.members:
            self._policy.exclude(f"before it could join, {failure.cause}", [worker.host])
        else:
            evidence.outcome.failures.append(failure)
            if ending.event is Event.GONE and not Host(worker.host, 1).is_local:
                evidence.lost_hosts.append(worker.host)

    def _check_heartbeats(self) -> None:
        if hosts := self._ranks.late_hosts():
            description = self._ranks.describe_lateness(hosts)
        elif hosts := self._ranks.silent_hosts():
            description = self._ranks.describe_silence(hosts)
        else:
            return
        outcome = self._roster.evidence.outcome
        if any(worker.host in hosts for worker in self._roster.survivors):
            outcome.silent_hosts, outcome.cause = [*outcome.silent_hosts, *hosts], description
        else:
            self._policy.exclude(description, hosts)
        self._crew.abandon(hosts)

    def _steer(self) -> None:
        roster = self._roster
        if roster.is_over and not self._have_all_left():
            return
        if roster.is_over and (roster.evidence.has_deaths or not self._is_judged):
            self._judge()
        if self._watch.outcome.status != 0 or (self._finishers and not roster.survivors):
            return
        wanted = self._policy.placement(hosts_of(roster.workers.values()), are_alive=True)
        surplus = [] if self._finishers else roster.beyond(wanted)
        self._crew.dismiss(w for w in surplus if roster.is_over or not w.place)
        if not roster.survivors:
            self._start_again()
        elif roster.is_over:
            self._go_on(wanted)
        else:
            self._crew.has_news = any(w.place for w in surplus) or self._have_newcomers_gathered()
        if roster.survivors and not self._finishers:
            self._crew.fill(wanted)

    def _have_all_left(self) -> bool:
        """Whether each member of the generation that is over is dead, or waits for the next."""
        survivors, now = self._roster.survivors, self._ranks.now
        late = [worker for worker in survivors if not worker.is_waiting]
        if len(late) in (0, len(survivors)):
            self._remind_at = self._abandon_at = math.inf
            return not late
        options = self._policy.options
        self._remind_at = min(self._remind_at, now + options.silence_seconds)
        self._abandon_at = min(self._abandon_at, now + options.wait_seconds)
        who = f"the others wait in init for ranks {[worker.rank for worker in late]}"
        if now >= self._abandon_at:
            cause = f"{who}, which did not come within {options.wait_seconds:g} s."
            failure = Ending(late[0].number, Event.FAILED, 1, "").as_failure(late[0].rank)
            self._roster.evidence.outcome.failures.append(failure._replace(cause=cause))
            self._crew.kill(late)
        elif now >= self._remind_at:
            self._remind_at = math.inf
            say(f"{who}, which will be ended at the elastic timeout.")
        return False

    def _judge(self) -> None:
        roster, policy = self._roster, self._policy
        evidence, roster.evidence = roster.evidence, Evidence()
        is_first, self._is_judged = not self._is_judged, True
        outcome, survivors = evidence.outcome, roster.survivors
        if self._finishers and roster.generation < 0 and survivors:
            self._watch.fail(1, self._ranks.describe_absence(self._finishers[0].rank))
            return
        if evidence.has_deaths or (survivors and roster.generation >= 0 and not self._is_changed):
            used = self.placement = hosts_of(roster.members)
            outcome.has_started = self._ranks.has_started
            job = replace(self._job, size=len(roster.members), hosts=used)
            lost = list(dict.fromkeys(evidence.lost_hosts))
            cause = root_cause.find(job, outcome, evidence.reports, lambda _: lost)
            status = next((failure.status for failure in outcome.failures), 1)
            if self._finishers and not survivors:
                policy.status = status
                raise GivingUp(cause.description)
            policy.blame(cause._replace(is_everywhere=False) if survivors else cause, status, used)
        elif roster.generation < 0 or not survivors:
            self._is_judged = False
            return
        elif not self._finishers:
            policy.note_change_of_hosts()
        if is_first:
            policy.count_reset()

    @property
    def _is_changed(self) -> bool:
        return self._crew.has_told_news or bool(self._finishers)

    def _go_on(self, wanted: list[Host]) -> None:
        workers, policy = self._roster.workers.values(), self._policy
        if not self._finishers:
            if not policy.has_enough(sum(host.slots for host in wanted), hosts_of(workers)):
                return
            if sum(worker.is_waiting for worker in workers) < policy.options.least:
                return
        self._crew.form_generation()
        self._is_judged, self._gathered_at = False, math.inf
        self.placement = hosts_of(self._roster.members)
        if self._roster.generation > 0 or policy.resets > self._resets_at_start:
            say(f"going on with {spelled(self.placement)}.")

    def _have_newcomers_gathered(self) -> bool:
        are_ready = [worker.is_waiting for worker in self._roster.newcomers]
        if not any(are_ready):
            self._gathered_at = math.inf
            return False
        self._gathered_at = min(self._gathered_at, self._ranks.now + _GATHERING_SECONDS)
        return all(are_ready) or self._ranks.now >= self._gathered_at
