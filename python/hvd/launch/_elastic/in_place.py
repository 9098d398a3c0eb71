"""One start of an elastic job over TCP, which lasts for as long as any worker survives."""

import contextlib
from dataclasses import replace

from hvd.launch._elastic import root_cause
from hvd.launch._elastic.arrivals import Arrivals
from hvd.launch._elastic.crew import LEAVING_SECONDS, Crew
from hvd.launch._elastic.policy import GivingUp, Policy, spelled
from hvd.launch._elastic.roster import Evidence, Worker, hosts_of
from hvd.launch._hosts import Host
from hvd.launch._job import Ending, Outcome, Pump, Source, Watch
from hvd.launch._messages import say
from hvd.launch._rank import Event
from hvd.launch._spec import JobSpec

# At a restart, for a worker that has only just joined, and may wait for the others in vain.
_JOINER_SECONDS = 1.0


class InPlace:
    def __init__(self, job: JobSpec, policy: Policy, crew: Crew, owns_process: bool) -> None:
        self.placement = job.placement
        self._job = job
        self._policy = policy
        self._crew = crew
        self._roster = crew.roster
        self._heartbeats = crew.launcher.heartbeats
        self._arrivals = Arrivals(crew, policy.options.wait_seconds)
        self._watch = Watch(job, crew.launcher, owns_process, policy.store.on_ending)
        self._finishers: list[Worker] = []  # once there is one, the job takes no new workers
        self._is_reset_counted = False  # for the end of this generation
        self._starts_again = False

    def run(self, source: Source | None) -> Outcome | None:
        """None if all ranks are to start again."""
        crew, outcome = self._crew, self._watch.outcome
        with contextlib.closing(crew), self._watch.attending():
            with crew.turn:
                crew.start(self._roster.members)
            pump = Pump(source, crew.launcher.input, self._roster.members[0].number)
            while crew.launcher.is_running:
                endings = self._watch.advance(pump, crew.alarm)
                with crew.turn:
                    crew.advance()
                    self._advance(endings)
        last = [*self._finishers, *self._roster.members]
        self._policy.ranks = outcome.ranks = {worker.number: worker.rank for worker in last}
        return None if self._starts_again and outcome.status == 0 else outcome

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
            if not self._starts_again:
                self._steer()
        except GivingUp as reason:
            advice = self._policy.store.hand_over()
            # Ranks that are leaving for a restart have `finally` blocks to run.
            delay = LEAVING_SECONDS if self._starts_again else 0
            self._watch.fail(self._policy.status, f"{reason}{advice}", delay)

    def _resize(self) -> None:
        roster = self._roster
        joiners = [worker for worker in roster.survivors if 0 < worker.joined == roster.generation]
        self._crew.dismiss(joiners, _JOINER_SECONDS)
        self._start_again()
        if self._crew.has_told_news and not self._is_reset_counted:
            self._policy.note_change_of_hosts()
        # Otherwise this completes the reset that formed the generation.
        if self._crew.has_told_news or roster.generation == 0:
            self._count_reset()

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
            if ending.event is Event.GONE:
                evidence.lost_hosts.append(worker.host)

    def _check_heartbeats(self) -> None:
        beats, evidence = self._heartbeats, self._roster.evidence
        if hosts := beats.late_hosts():  # a host that takes no login may still have good workers
            description, numbers = beats.describe_lateness(hosts), beats.unstarted
        elif hosts := beats.silent_hosts() or self._crew.cut_off_hosts():
            description, numbers = beats.describe_silence(hosts), list(beats.hosts)
        else:
            return
        if self._crew.abandon([number for number in numbers if beats.hosts[number] in hosts]):
            evidence.outcome.cause = description
            evidence.outcome.silent_hosts += hosts
            evidence.lost_hosts += hosts
        else:
            self._policy.exclude(description, hosts)

    def _steer(self) -> None:
        roster = self._roster
        if roster.is_over:
            if not self._arrivals.have_members_come():
                return
            self._judge()
        if self._finishers:
            if roster.survivors and roster.generation < 0:
                self._watch.fail(1, self._heartbeats.describe_absence(self._finishers[0].rank))
            elif roster.survivors and roster.is_over:
                self._form_generation()
            return
        wanted = self._policy.placement(hosts_of(roster.workers.values()), are_alive=True)
        surplus = roster.beyond(wanted)
        self._crew.dismiss(w for w in surplus if roster.is_over or not w.place)
        if not roster.survivors:
            self._start_again()
            return
        if not roster.is_over:
            is_shrinking = any(worker.place for worker in surplus)
            self._crew.has_news = is_shrinking or self._arrivals.have_newcomers_come()
        elif self._are_enough_waiting(wanted):
            self._form_generation()
        if not self._watch.steering.pause.is_under_way:  # a newcomer would miss it
            self._crew.fill(wanted)

    def _judge(self) -> None:
        """Called for as long as the next generation cannot form, since more may die meanwhile."""
        roster = self._roster
        evidence, roster.evidence = roster.evidence, Evidence()
        if evidence.has_deaths:
            self._blame(evidence)
        elif self._is_reset_counted or roster.generation < 0 or self._finishers:
            return
        elif self._crew.has_told_news:
            self._policy.note_change_of_hosts()
        else:
            self._blame(evidence)
        self._count_reset()

    def _blame(self, evidence: Evidence) -> None:
        roster, outcome = self._roster, evidence.outcome
        outcome.has_started = self._heartbeats.has_started
        job = replace(self._job, size=len(roster.members), hosts=self.placement)
        cause = root_cause.find(
            job, outcome, evidence.reports, lambda far: [n for n in far if n in evidence.lost_hosts]
        )
        status = next((failure.status for failure in outcome.failures), 1)
        if len(roster.survivors) >= self._policy.options.least:
            cause = cause._replace(is_everywhere=False)
        elif self._finishers and not roster.survivors:
            self._policy.status = status
            raise GivingUp(cause.description)
        self._policy.blame(cause, status, self.placement)

    def _count_reset(self) -> None:
        if not self._is_reset_counted:
            self._is_reset_counted = True
            self._policy.count_reset()

    def _are_enough_waiting(self, wanted: list[Host]) -> bool:
        workers = self._roster.workers.values()
        if not self._policy.has_enough(sum(host.slots for host in wanted), hosts_of(workers)):
            return False
        return sum(worker.is_waiting for worker in workers) >= self._policy.options.least

    def _form_generation(self) -> None:
        self._crew.form_generation()
        self.placement = hosts_of(self._roster.members)
        if self._is_reset_counted:
            say(f"going on with {spelled(self.placement)}.")
        self._is_reset_counted = False
