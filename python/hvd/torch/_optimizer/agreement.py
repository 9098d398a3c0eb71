"""The exchanges by which ranks learn where the others stand, and what they have.

A rank that has joined takes no part: it adds zeros, which say nothing, and no reports.
"""

from typing import Final, NamedTuple, TypeVar

import numpy as np

from hvd import _collectives
from hvd._common import ops
from hvd._process_set import ProcessSet, engine_of

T = TypeVar("T")

# Where a rank stands. Those that stand lowest go on first, since they may have more to add.
IN_BACKWARD: Final = 1  # a hook reads a gradient
READING: Final = 2  # plus the passes that it has run
A_DROP: Final = 1 << 32  # what a reader adds for each time that it has dropped complete gradients
ANSWERING: Final = (1 << 60) + 2  # from another collective, where it waits for a rank that is here
JOINING: Final = ANSWERING + 1
STEPPING: Final = ANSWERING + 2
_TOP: Final = 1 << 61  # less a number, it turns Max into Min


class Standing(NamedTuple):
    """Of one rank; or of all, where each flag says that some rank has it."""

    lowest: int
    highest: int
    drops: int  # the most, since the last round
    has_sent: bool  # some bucket
    has_unsent: bool
    has_more: bool  # than its buckets hold
    needs_whole: bool  # gradients, and not only its slices
    exposed: bool  # the program has had reduced gradients since the last step

    @property
    def is_for_a_hook(self) -> bool:
        return self.lowest % A_DROP == IN_BACKWARD

    @property
    def readers_drops(self) -> int:
        """A rank with more has gone on from the gradients that are being read."""
        return min(self.lowest // A_DROP, self.drops) if self.lowest < ANSWERING else self.drops


def summons(position: int) -> bool:
    """Whether other ranks may well be waiting elsewhere for one that stands there.

    A reader cannot go on with what the others have sent, since they may have more passes to run,
    nor wait for their step, since they may be waiting for it. So it summons them. A rank that finds
    the summoner absent from its own request is certain to be stuck, so where it answers does not
    depend on timing.
    """
    return 0 < position < ANSWERING or position == JOINING


class Agreement:
    def __init__(self, name: str, process_set: ProcessSet) -> None:
        self._name = f"{name}.agreement"
        self._process_set = process_set

    def meet(self, own: Standing) -> Standing:
        """Cost: one allreduce of 64 bytes."""
        values = [_TOP - own.lowest, *own[1:]]
        lowest, highest, drops, *flags = self._greatest(values, "", summons(own.lowest))
        return Standing(_TOP - lowest, highest, drops, *map(bool, flags))

    def is_summoned(self, ranks: list[int], by_any_name: bool = False) -> bool:
        """Whether one of these waits in `meet`, and makes no other call until this one comes."""
        engine = self._process_set._engine
        names = engine.summonses_from(ranks) if engine else []
        return bool(names) if by_any_name else f"allreduce.{self._name}" in names

    def gather(self, own: T) -> list[T]:
        return _collectives.gather_objects(own, self._name, self._process_set, joinable=True)

    def is_same(self, number: int) -> bool:
        most, least = self._greatest([number, _TOP - number], ".same")
        return most == _TOP - least

    def on_any(self, holds: bool) -> bool:
        return bool(self._greatest([holds], ".any")[0])

    def _greatest(self, values: list[int], suffix: str, summons: bool = False) -> list[int]:
        both = [np.array(values, np.int64)]
        engine = engine_of(self._process_set, "allreduce")
        engine.run("allreduce", both, both, self._name + suffix, ops.Max, summons=summons)
        return list(both[0].tolist())
