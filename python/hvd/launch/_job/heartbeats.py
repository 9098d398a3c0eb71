"""Which ranks have started, are still heard from, or have finished."""

import math

from hvd.launch._spec import JobSpec

_PRESUMED_START_SECONDS = 5.0  # for ranks that cannot be heard


class HeartbeatMonitor:
    """Follows the ranks' reports. Its clock runs only while horovodrun listens.

    While that is suspended, or held up by the reader of its output, no rank can be heard.
    """

    def __init__(self, job: JobSpec, is_heard: bool) -> None:
        """Unless `is_heard`, the ranks' reports go elsewhere, and their lack means nothing."""
        self._hosts = job.host_of_each_rank
        self._start_seconds = job.start_seconds if is_heard and not job.is_local else math.inf
        self._silence_seconds = job.silence_seconds if is_heard else math.inf
        self._early_seconds = job.start_seconds
        self._is_heard = is_heard
        self._now = 0.0
        self._started: set[int] = set()
        self._finished: set[int] = set()
        self._in_init: set[int] = set()  # or past it
        self._expected = job.size
        self._heard_at: dict[int, float] = {}  # of the running ranks, the longest silent first
        self._first_to_finish: tuple[int, float] | None = None

    @property
    def has_started(self) -> bool:
        return bool(self._started)

    @property
    def have_all_started(self) -> bool:
        if not self._is_heard:
            return self._now > _PRESUMED_START_SECONDS
        return len(self._started) >= self._expected

    @property
    def running(self) -> set[int]:
        return set(self._heard_at)

    def advance(self, seconds: float) -> None:
        self._now += seconds

    def note_started(self, rank: int, size: int) -> None:
        self._started.add(rank)
        self._expected = size  # --mpi-args may have changed it
        self._heard_at[rank] = self._now

    def note_alive(self, rank: int) -> None:
        if self._heard_at.pop(rank, None) is not None:
            self._heard_at[rank] = self._now

    def note_in_init(self, rank: int) -> None:
        self._in_init.add(rank)

    def note_ended(self, rank: int, succeeded: bool) -> None:
        self._heard_at.pop(rank, None)
        if succeeded:
            self._finished.add(rank)
            self._first_to_finish = self._first_to_finish or (rank, self._now)

    def unfinished_hosts(self) -> list[str]:
        """Those with a rank that has not been heard to succeed."""
        return self._hosts_of(set(range(self._expected)) - self._finished) if self._is_heard else []

    def finished_hosts(self) -> list[str]:
        """Those on which every rank has succeeded."""
        unfinished = set(self.unfinished_hosts())
        return [name for name in self._hosts_of(self._finished) if name not in unfinished]

    def late_hosts(self) -> list[str]:
        """Those with a rank that should have started by now."""
        if self._now < self._start_seconds or len(self._started) >= self._expected:
            return []
        return self._hosts_of(set(range(len(self._hosts))) - self._started)

    def silent_hosts(self) -> list[str]:
        """Once a rank has been silent for too long, the hosts of all that are well on the way."""
        if self._now - next(iter(self._heard_at.values()), self._now) <= self._silence_seconds:
            return []
        since = self._now - self._silence_seconds / 2
        return self._hosts_of({rank for rank, heard in self._heard_at.items() if heard < since})

    def absent_rank(self) -> int | None:
        """One that finished without MPI_Init, in which others now wait for it."""
        return min(self._finished - self._in_init, default=None) if self._in_init else None

    def take_early_leaver(self) -> int | None:
        """Once, a rank that finished long ago. Ranks that have called `init` finish together."""
        if self._first_to_finish is None or not self._heard_at:
            return None
        rank, finished = self._first_to_finish
        if self._now - finished < self._early_seconds:
            return None
        self._early_seconds = math.inf
        return rank

    def _hosts_of(self, ranks: set[int]) -> list[str]:
        return list(dict.fromkeys(name for rank, name in enumerate(self._hosts) if rank in ranks))
