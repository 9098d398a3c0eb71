"""The hosts that an elastic job may use."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence

from hvd.launch._hosts import Host, place


class Pool:
    """What `listed` returns at any moment, less the hosts that have failed."""

    def __init__(
        self, listed: Callable[[], Sequence[Host]], cooldown: tuple[float, float] | None
    ) -> None:
        self._listed = listed
        self._cooldown = cooldown
        self._failures: Counter[str] = Counter()
        self._excluded_until: dict[str, float] = {}

    def exclude(self, name: str) -> float:
        """Leave out a host that has failed. Returns for how long, which doubles each time."""
        seconds = math.inf
        if self._cooldown is not None:
            least, most = self._cooldown
            seconds = min(most, least * 2.0 ** min(self._failures[name], 32))
        self._failures[name] += 1
        self._excluded_until[name] = time.monotonic() + seconds
        return seconds

    def placement(self, most: int, current: Sequence[Host], are_alive: bool = False) -> list[Host]:
        """Where up to `most` ranks should be now. Ranks stay where they are, if they can.

        Ranks that `are_alive` can stay on an excluded host. Takes time in proportion to the
        number of hosts.
        """
        now = time.monotonic()
        staying = dict(current) if are_alive else {}
        slots = {
            name: min(count, staying.get(name, 0))
            if self._excluded_until.get(name, now) > now
            else count
            for name, count in self._listed()
        }
        kept = [Host(name, min(ranks, slots[name])) for name, ranks in current if slots.get(name)]
        room = [Host(name, count) for name, count in (Counter(slots) - Counter(dict(kept))).items()]
        ranks: Counter[str] = Counter()
        for name, count in place([*kept, *room], most):
            ranks[name] += count
        return [Host(name, count) for name, count in ranks.items()]

    def slots_in_prospect(self, alive: Sequence[Host] = ()) -> int:
        """The listed slots, less the free ones of hosts that are excluded for good."""
        staying = dict(alive)
        return sum(
            staying.get(name, 0) if self._excluded_until.get(name) == math.inf else count
            for name, count in self._listed()
        )
