"""Which ranks have started, are still heard from, or have finished."""

import math

from hvd.launch._spec import JobSpec

_PRESUMED_START_SECONDS = 5.0  # for ranks that cannot be heard


class HeartbeatMonitor:
    """Follows the ranks' reports. Its clock runs only while horovodrun listens.

    While that is suspended, or held up by the reader of its output, no rank can be heard.
    Where ranks can change, the number of a worker stands in for its rank.
    """

    def __init__(self, job: JobSpec, is_heard: bool) -> None:
        """Unless `is_heard`, the ranks' reports go elsewhere, and their lack means nothing."""
        self.hosts: dict[int, str] = {}
        self.has_started = False  # whether any has
        self._start_seconds = job.start_seconds
        self._silence_seconds = job.silence_seconds if is_heard else math.inf
        self._early_seconds = job.start_seconds
        self._is_heard = is_heard
        self.now = 0.0
        self._due: dict[int, float] = {}  # when those that have not started will be late
        self._finished: set[int] = set()
        self._in_init: set[int] = set()  # or past it
        self._is_lingering = False
        self._heard_at: dict[int, float] = {}  # of the running ranks, the longest silent first
        self._first_to_finish: tuple[int, float] | None = None

    @property
    def have_all_started(self) -> bool:
        if not self._is_heard:
            return self.now > _PRESUMED_START_SECONDS
        return not self._due

    @property
    def unstarted(self) -> list[int]:
        return list(self._due)

    @property
    def running(self) -> set[int]:
        return set(self._heard_at)

    def advance(self, seconds: float) -> None:
        self.now += seconds

    def expect(self, rank: int, host: str, is_timed: bool) -> None:
        self.hosts[rank] = host
        self._due[rank] = self.now + self._start_seconds if is_timed else math.inf

    def is_awaited(self, rank: int) -> bool:
        """Whether it is expected, and has not ended."""
        return rank in self._due or rank in self._heard_at

    def forget(self, rank: int) -> None:
        self._due.pop(rank, None)
        self._heard_at.pop(rank, None)

    def note_started(self, rank: int, size: int | None) -> None:
        if size is not None and size != len(self.hosts):  # --mpi-args has changed it
            for other in range(len(self.hosts), size):
                self.expect(other, "a host of --mpi-args", is_timed=False)
            for other in range(size, len(self.hosts)):
                del self.hosts[other], self._due[other]
        if self._due.pop(rank, None) is not None:
            self.has_started, self._heard_at[rank] = True, self.now

    def note_lingering(self) -> None:
        """A rank's process stays until no rank runs, since at its exit mpiexec would kill them."""
        self._is_lingering = True

    def take_lingering(self) -> bool:
        """Whether it is time to send such processes away."""
        is_time = self._is_lingering and not self._heard_at
        self._is_lingering &= not is_time
        return is_time

    def note_alive(self, rank: int) -> None:
        if self._heard_at.pop(rank, None) is not None:
            self._heard_at[rank] = self.now

    def note_in_init(self, rank: int) -> None:
        self._in_init.add(rank)

    def note_ended(self, rank: int, succeeded: bool) -> None:
        self.forget(rank)
        if succeeded:
            self._finished.add(rank)
            self._first_to_finish = self._first_to_finish or (rank, self.now)

    def unfinished_hosts(self) -> list[str]:
        """Those with a rank that has not been heard to succeed."""
        return self._hosts_of(self.hosts.keys() - self._finished) if self._is_heard else []

    def finished_hosts(self) -> list[str]:
        """Those on which every rank has succeeded."""
        unfinished = set(self.unfinished_hosts())
        return [name for name in self._hosts_of(self._finished) if name not in unfinished]

    def late_hosts(self) -> list[str]:
        """Those with a rank that should have started by now."""
        late = {rank for rank, due in self._due.items() if due <= self.now}
        return self._hosts_of(late) if self._is_heard else []

    def silent_hosts(self) -> list[str]:
        """Once a rank has been silent for too long, the hosts of all that are well on the way."""
        if self.now - next(iter(self._heard_at.values()), self.now) <= self._silence_seconds:
            return []
        since = self.now - self._silence_seconds / 2
        return self._hosts_of({rank for rank, heard in self._heard_at.items() if heard < since})

    def absent_rank(self) -> int | None:
        """One that finished without init, in which others now wait for it."""
        return min(self._finished - self._in_init, default=None) if self._in_init else None

    def take_early_leaver(self) -> int | None:
        """Once, a rank that finished long ago. Ranks that have called `init` finish together."""
        if self._first_to_finish is None or not self._heard_at:
            return None
        rank, finished = self._first_to_finish
        if self.now - finished < self._early_seconds:
            return None
        self._early_seconds = math.inf
        return rank

    def describe_lateness(self, hosts: list[str]) -> str:
        return (
            f"ranks on {', '.join(hosts)} did not start within {self._start_seconds:g} s. "
            "Check that ssh reaches each host without a question, and that each can connect "
            "back to this one. If they are only slow, raise --start-timeout."
        )

    def describe_silence(self, hosts: list[str]) -> str:
        return f"nothing was heard from {', '.join(hosts)} for {self._silence_seconds:g} s."

    @staticmethod
    def describe_absence(rank: int) -> str:
        return (
            f"rank {rank} finished without calling init, where the others wait for it. "
            "Call init on every rank."
        )

    def _hosts_of(self, ranks: set[int]) -> list[str]:
        return list(dict.fromkeys(self.hosts[rank] for rank in sorted(ranks)))
