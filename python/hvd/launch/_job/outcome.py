"""How a rank ended, and how a job did."""

import signal
from dataclasses import dataclass, field
from typing import NamedTuple

from hvd.launch._rank import Event, exit_status


class Failure(NamedTuple):
    rank: int
    status: int
    cause: str


class Ending(NamedTuple):
    number: int  # the rank, unless that can change
    event: Event  # GONE if its process ended without a word
    code: int
    host: str

    def as_failure(self, rank: int) -> Failure:
        if self.code < 0:
            fate = f"was ended by signal {-self.code} ({signal.strsignal(-self.code)})."
        else:
            fate = f"exited with status {self.code}."
        if self.event is Event.GONE:
            fate = (
                f"was lost: its ssh, or the process that watched it, {fate} Check that the host is "
                "up, that ssh reaches it without a question, and that it has hvd at the same path."
            )
        return Failure(rank, exit_status(self.code) or 1, f"rank {rank} on {self.host} {fate}")


@dataclass
class Outcome:
    status: int = 0  # that of the first rank to fail
    cause: str = ""
    signal: int | None = None  # the one that we were sent
    has_started: bool = False  # whether any rank has
    failures: list[Failure] = field(default_factory=list)  # in order of arrival
    silent_hosts: list[str] = field(default_factory=list)
    has_lost_output: bool = False
    ranks: dict[int, int] = field(default_factory=dict)  # the last, by their messages' subject
