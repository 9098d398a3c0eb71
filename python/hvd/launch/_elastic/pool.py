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

    def placement(self, most: int, current: Sequence[Host]) -> list[Host]:
        """Where up to `most` ranks should be now. Ranks stay where they are, if they can.

        Takes time in proportion to the number of hosts.
        """
        now = time.monotonic()
        usable = [h for h in self._listed() if self._excluded_until.get(h.name, now) <= now]
        slots = dict(usable)
        kept = [Host(name, min(ranks, slots[name])) for name, ranks in current if name in slots]
        room = [Host(name, count) for name, count in (Counter(slots) - Counter(dict(kept))).items()]
        ranks: Counter[str] = Counter()
        for name, count in place([*kept, *room], most):
            ranks[name] += count
        return [Host(name, count) for name, count in ranks.items()]

    def slots_in_prospect(self) -> int:
        """The slots of the listed hosts that are not excluded for good."""
        return sum(h.slots for h in self._listed() if self._excluded_until.get(h.name) != math.inf)
