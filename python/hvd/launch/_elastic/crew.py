"""The processes behind a roster: starting them, answering them, and sending them away."""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from hvd._bootstrap import ELASTIC_VARIABLE, Answer, Bytes, Message, Silence
from hvd._common import launchers
from hvd.launch import _rank
from hvd.launch._elastic.commit_store import CommitStore
from hvd.launch._elastic.roster import Roster, Worker
from hvd.launch._hosts import Host
from hvd.launch._job import Channels, TcpLauncher
from hvd.launch._spec import JobSpec

# A worker that has been sent away allows itself 10 s, and its children get 2 s more.
LEAVING_SECONDS = 15.0


class Crew:
    """Workers are answered on other threads, so all else must hold `turn`."""

    def __init__(
        self,
        job: JobSpec,
        store: CommitStore,
        services: Mapping[str, Answer],
        numbers: Iterator[int],
    ) -> None:
        self._job = job
        self._store = store
        self._numbers = numbers
        hosts = job.host_of_each_rank
        self.roster = Roster([Worker(next(numbers), name, rank) for rank, name in enumerate(hosts)])
        self.launcher = TcpLauncher(job)
        self.turn = threading.Lock()
        self.alarm = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)  # a worker has news for us
        self.has_news = False  # for the workers
        self.has_told_news = False
        self.is_resizing = False
        own: dict[str, Answer] = dict.fromkeys((launchers.STORE, ELASTIC_VARIABLE), self._answer)
        # A worker may still be heard through ssh, on another network than the job's.
        self._cut_off: set[int] = set()
        silence = Silence(job.silence_seconds, self._note_cut_off)
        self._channels = Channels(job, {**services, **own}, silence)
        self._started: dict[int, str] = {}  # the host of each process that may still run
        self._leaving: dict[int, float] = {}  # with the time at which it is killed

    def start(self, workers: Sequence[Worker]) -> None:
        """Until `init` gives them their places, they have those that they are likely to get."""
        self.roster.workers |= {worker.number: worker for worker in workers}
        everyone = list(self.roster.workers.values())
        places = dict(zip(everyone, _rank.places([w.host for w in everyone]), strict=True))
        self.launcher.output.renumber({worker.number: worker.rank for worker in workers})
        for worker in workers:
            host = [Host(worker.host, 1)]
            variables = places[worker] | self._channels.invitations(host)
            variables |= self._store.variables_for(replace(self._job, size=1, hosts=host))
            variables[launchers.WORKER] = str(worker.number)
            self._started[worker.number] = worker.host
            self.launcher.add(worker.number, worker.host, variables)

    def fill(self, wanted: Sequence[Host]) -> None:
        """Start newcomers in the free slots. A process that is on its way out still takes one."""
        self._started = {n: host for n, host in self._started.items() if self.launcher.has(n)}
        free = Counter(dict(wanted)) - Counter(self._started.values())
        ranked = enumerate(free.elements(), start=len(self.roster.workers))
        if workers := [Worker(next(self._numbers), name, rank) for rank, name in ranked]:
            self.start(workers)

    def form_generation(self) -> None:
        self.roster.form_generation()
        self.has_news = self.has_told_news = False
        self.launcher.output.renumber({w.number: w.rank for w in self.roster.members})

    def dismiss(self, workers: Iterable[Worker], seconds: float = LEAVING_SECONDS) -> None:
        """Have them exit within `seconds`. One that is still starting has nothing to lose."""
        for worker in list(workers):
            if not (worker.place or worker.is_waiting):
                self.kill([worker])
            else:
                self.roster.remove(worker)
                self._leaving[worker.number] = self.launcher.heartbeats.now + seconds

    def kill(self, workers: Iterable[Worker]) -> None:
        for worker in list(workers):
            self.roster.remove(worker)
            self.launcher.remove(worker.number)

    def abandon(self, numbers: Sequence[int]) -> bool:
        """Kill these processes, dismissed or not. Returns whether any was a member's."""
        workers = [self.roster.workers[n] for n in numbers if n in self.roster.workers]
        self.kill(workers)
        for number in numbers:
            self.launcher.remove(number)
        return any(worker in self.roster.members for worker in workers)

    def cut_off_hosts(self) -> list[str]:
        self._cut_off &= self.roster.workers.keys()
        return sorted({self.roster.workers[number].host for number in self._cut_off})

    def advance(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self.alarm)
        for number, deadline in list(self._leaving.items()):
            if deadline < self.launcher.heartbeats.now:
                del self._leaving[number]
                self.launcher.remove(number)

    def close(self) -> None:
        self._channels.close()
        os.close(self.alarm)

    def _answer(self, message: Message, subject: int, body: bytearray) -> Bytes:
        if message in (Message.KEEP, Message.RECALL):
            return self._store.answer(message, subject, body)
        with self.turn:
            if message in (Message.SET, Message.GET):
                return self.roster.table.answer(message, subject, body)
            if (worker := self.roster.workers.get(subject)) and message is not Message.NEWS:
                self._note(worker, message)
            if message is Message.PLACE:
                return self.roster.answer_place(subject, int(body))
            if message is Message.NEWS and self.has_news:
                self.has_told_news = True
                return b"changed"
        return b""

    def _note_cut_off(self, number: int) -> None:
        with self.turn:
            self._cut_off.add(number)

    def _note(self, worker: Worker, message: Message) -> None:
        if message is Message.RESIZE:
            self.is_resizing = True
        elif message is not Message.PLACE and worker in self.roster.members:
            self.roster.evidence.reports.setdefault(worker.rank, message)
        if not worker.is_waiting:
            os.eventfd_write(self.alarm, 1)
