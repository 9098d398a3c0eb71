"""Waiting for workers to ask for their places in the next generation."""

import math

from hvd.launch._elastic.crew import Crew
from hvd.launch._job import Failure
from hvd.launch._messages import say

_REMINDER_SECONDS = 60.0  # as for a stall
# How long a newcomer that is ready waits for the others, to spare the job a reset for each.
_GATHERING_SECONDS = 10.0


class Arrivals:
    def __init__(self, crew: Crew, wait_seconds: float) -> None:
        self._crew = crew
        self._wait_seconds = wait_seconds
        self._gathered_at = self._remind_at = self._abandon_at = math.inf

    def have_members_come(self) -> bool:
        """Whether each is dead or waiting. Those that keep the others for too long are killed."""
        roster, now = self._crew.roster, self._crew.launcher.heartbeats.now
        survivors, self._gathered_at = roster.survivors, math.inf
        late = [worker for worker in survivors if not worker.is_waiting]
        if len(late) in (0, len(survivors)):
            self._remind_at = self._abandon_at = math.inf
            return not late
        self._remind_at = min(self._remind_at, now + _REMINDER_SECONDS)
        if roster.generation >= 0:  # a script may take any time to reach its first init
            self._abandon_at = min(self._abandon_at, now + self._wait_seconds)
        if now >= self._abandon_at:
            for worker in late:
                cause = (
                    f"rank {worker.rank} on {worker.host} kept the others waiting for "
                    f"{self._wait_seconds:g} s. If it is only slow, raise --elastic-timeout."
                )
                roster.evidence.outcome.failures.append(Failure(worker.rank, 1, cause))
            self._crew.kill(late)
        elif now >= self._remind_at:
            self._remind_at = math.inf
            say(f"the other ranks are waiting in init for ranks {[w.rank for w in late]}.")
        return False

    def have_newcomers_come(self) -> bool:
        """Whether it is time to interrupt the job for them."""
        now = self._crew.launcher.heartbeats.now
        are_ready = [worker.is_waiting for worker in self._crew.roster.newcomers]
        if not any(are_ready):
            self._gathered_at = math.inf
            return False
        self._gathered_at = min(self._gathered_at, now + _GATHERING_SECONDS)
        return all(are_ready) or now >= self._gathered_at
