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
ANSWERING: Final = 1 << 40  # from another collective, in which it waits for a rank that is here
JOINING: Final = ANSWERING + 1
DROPPING: Final = ANSWERING + 2
STEPPING: Final = ANSWERING + 3
_TOP: Final = 1 << 41  # less a number, it turns Max into Min


class Standing(NamedTuple):
    """Of one rank; or of all, where each flag says that some rank has it."""

    lowest: int
    highest: int
    has_sent: bool  # some bucket
    has_unsent: bool
    has_more: bool  # than its buckets hold
    needs_whole: bool  # gradients, and not only its slices
    exposed: bool  # the program has had reduced gradients since the last step


class Agreement:
    def __init__(self, name: str, process_set: ProcessSet) -> None:
        self._name = f"{name}.agreement"
        self._process_set = process_set

    def meet(self, own: Standing) -> Standing:
        """Cost: one allreduce of 56 bytes."""
        summons = own.lowest < ANSWERING or own.lowest == JOINING
        lowest, highest, *flags = self._greatest([_TOP - own.lowest, *own[1:]], "", summons)
        return Standing(_TOP - lowest, highest, *map(bool, flags))

    def is_summoned(self, ranks: list[int], by_any_name: bool = False) -> bool:
        """Whether one of these waits in `meet`, and will make no other call until this one comes."""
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
