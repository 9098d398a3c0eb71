"""Where an elastic job runs, whom it blames, and when it gives up: the same on either transport."""

import math
import sys
import time
from collections.abc import Sequence

from hvd.launch._elastic.commit_store import CommitStore
from hvd.launch._elastic.elasticity import Elasticity
from hvd.launch._elastic.pool import Pool
from hvd.launch._elastic.root_cause import RootCause
from hvd.launch._hosts import Host
from hvd.launch._messages import say

# After this many errors with no commit between them, the program is at fault, and not its hosts.
_MOST_FRUITLESS_ERRORS = 5


class GivingUp(Exception):
    """Holds the reason."""


class Policy:
    def __init__(self, options: Elasticity, pool: Pool, store: CommitStore) -> None:
        self.options = options
        self.store = store
        self.resets = 0
        self.status = 1  # to give up with
        self.ranks: dict[int, int] = {}  # likewise, as in `Outcome`
        self._pool = pool
        self._fruitless_errors = 0
        self._progress = 0  # as of the last failure
        self._short_since: float | None = None

    def placement(self, current: Sequence[Host], are_alive: bool = False) -> list[Host]:
        """Where the ranks should be now, as `Pool.placement` has it."""
        return self._pool.placement(self.options.most, current, are_alive)

    def has_enough(self, slots: int, alive: Sequence[Host] = ()) -> bool:
        """Whether the job can go on with `slots`. Raises GivingUp once it is no use waiting."""
        options = self.options
        if slots >= (needed := options.least if self.resets else options.first):
            self._short_since = None
            return True
        shortage = f"the job needs {needed} slots, and has {slots}."
        if options.script is None and self._pool.slots_in_prospect(alive) < needed:
            raise GivingUp(f"{shortage} To try hosts again, give a cooldown range.")
        if self._short_since is None:
            self._short_since = time.monotonic()
            say(f"{shortage} Waiting up to {options.wait_seconds:g} s for more.")
        elif time.monotonic() - self._short_since > options.wait_seconds:
            raise GivingUp(f"{shortage} No more came within {options.wait_seconds:g} s.")
        return False

    def exclude(self, description: str, hosts: Sequence[str]) -> None:
        spans = {name: self._pool.exclude(name) for name in hosts}
        notes = [
            f"Excluding {n}{f' for {s:g} s' if s < math.inf else ''}." for n, s in spans.items()
        ]
        say(" ".join([description, *notes]))

    def blame(self, cause: RootCause, status: int, used: Sequence[Host]) -> None:
        """Deal with a failure of the ranks on the hosts `used`. May raise GivingUp."""
        self.status = status or 1
        self.exclude(cause.description, cause.hosts)
        if self.store.progress > self._progress:
            self._progress, self._fruitless_errors = self.store.progress, 0
        self._fruitless_errors += cause.is_error
        if self._fruitless_errors >= _MOST_FRUITLESS_ERRORS:
            raise GivingUp(f"the job has failed {self._fruitless_errors} times without a commit.")
        usable = dict(self._pool.placement(sys.maxsize, ())).keys()
        if cause.is_everywhere and self.options.cooldown is None and usable <= dict(used).keys():
            raise GivingUp("the job failed on every host.")

    def note_change_of_hosts(self) -> None:
        self.status = 1
        say("the hosts have changed.")

    def count_reset(self) -> None:
        if self.resets >= self.options.reset_limit:
            raise GivingUp(f"the job has reached its reset limit of {self.resets}.")
        self.resets += 1


def spelled(hosts: Sequence[Host]) -> str:
    return ",".join(f"{name}:{ranks}" for name, ranks in hosts)
