"""What starts the rank processes of a job, and stands between them and horovodrun."""

from collections.abc import Collection
from typing import Protocol

from hvd.launch._job.heartbeats import HeartbeatMonitor
from hvd.launch._job.output import Output

# From asking a job to end until all of it is killed.
STOP_SECONDS = 5.0


class Launcher(Protocol):
    heartbeats: HeartbeatMonitor
    output: Output  # which gets all that the processes write
    is_fragile: bool  # whether the job is lost with any of its ranks, unknown to the others

    @property
    def is_running(self) -> bool:
        """Whether a process remains, or some of its output."""

    def awaited(self) -> dict[int, int]:
        """The descriptors and events after which `advance` has something to do."""

    def advance(self, ready: Collection[int]) -> None: ...

    def carry(self, number: int) -> None:
        """Pass a signal on to the ranks, which have all started."""

    def end_by(self, number: int) -> None:
        """Pass on SIGINT or SIGTERM, whether they have started or not."""

    def stop(self) -> None:
        """Ask for the end of a job that has failed."""

    def abort(self) -> None:
        """Have the ranks killed."""

    def kill(self) -> None:
        """Leave nothing running on this host."""

    def close(self) -> None:
        """Release the pipes, once nothing runs."""
