"""The workers of an elastic job over TCP, and their places in its generations.

A *member* belongs to the latest generation, and a *newcomer* has been in none yet. The workers that
start together are the members of generation -1, which is over from the start.
"""

import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from hvd._bootstrap import Message, Table
from hvd.launch import _rank
from hvd.launch._hosts import Host
from hvd.launch._job import Outcome

_DISMISSAL = json.dumps({"generation": None}).encode()


@dataclass(eq=False)
class Worker:
    number: int
    host: str
    rank: int  # the latest; a newcomer's is a guess
    joined: float = math.inf  # its first generation
    is_waiting: bool = False  # for a place
    place: bytes = b""


@dataclass
class Evidence:
    """What is known about the end of a generation, by rank."""

    outcome: Outcome = field(default_factory=Outcome)
    reports: dict[int, Message] = field(default_factory=dict)
    lost_hosts: list[str] = field(default_factory=list)

    @property
    def has_deaths(self) -> bool:
        return bool(self.outcome.failures or self.outcome.silent_hosts or self.lost_hosts)


class Roster:
    def __init__(self, first: Sequence[Worker]) -> None:
        self.workers = {worker.number: worker for worker in first}  # neither dead nor dismissed
        self.members = list(first)  # in rank order, the dead too
        self.generation = -1
        self.is_over = True
        self.evidence = Evidence()
        self.table = Table()  # the generation's keys
        for worker in first:
            worker.joined = -1

    @property
    def survivors(self) -> list[Worker]:
        return [worker for worker in self.members if worker.number in self.workers]

    @property
    def newcomers(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.joined == math.inf]

    def answer_place(self, number: int, last: int) -> bytes:
        """As `hvd._bootstrap.tcp.worker` describes."""
        if (worker := self.workers.get(number)) is None:
            return _DISMISSAL
        if worker.place and not self.is_over:
            if last < self.generation:
                return worker.place
            self.is_over = True
            self.evidence.outcome.cause = f"a collective failed on rank {worker.rank}."
        worker.is_waiting = True
        return b""

    def remove(self, worker: Worker) -> None:
        del self.workers[worker.number]
        self.is_over |= worker.joined < math.inf

    def beyond(self, allowed: Sequence[Host]) -> list[Worker]:
        """The workers for which there is no slot: on each host, the last to have come."""
        room, found = Counter(dict(allowed)), []
        for worker in _by_seniority(self.workers.values()):
            room[worker.host] -= 1
            if room[worker.host] < 0:
                found.append(worker)
        return found

    def form_generation(self) -> None:
        """Of all who wait. Rank 0 has been in the job for longest, so it surely has the state."""
        hosts: dict[str, list[Worker]] = {}
        for worker in _by_seniority(w for w in self.workers.values() if w.is_waiting):
            hosts.setdefault(worker.host, []).append(worker)
        self.members = [worker for workers in hosts.values() for worker in workers]
        self.generation += 1
        self.is_over, self.evidence, self.table = False, Evidence(), Table()
        places = _rank.places([worker.host for worker in self.members])
        for rank, worker in enumerate(self.members):
            worker.rank, worker.is_waiting = rank, False
            worker.joined = min(worker.joined, self.generation)
            place = {"generation": self.generation, "variables": places[rank]}
            worker.place = json.dumps(place).encode()


def hosts_of(workers: Iterable[Worker]) -> list[Host]:
    return [Host(*entry) for entry in Counter(worker.host for worker in workers).items()]


def _by_seniority(workers: Iterable[Worker]) -> list[Worker]:
    return sorted(workers, key=lambda worker: (worker.joined, worker.rank))
