"""Parts of a tensor, and where two parts overlap. No list of indices is ever built."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hvd.torch._sharding import Placement

Index = tuple[slice, ...]


@dataclass(frozen=True)
class Block:
    """The elements whose index in each dimension lies in one of that dimension's runs, in order."""

    runs: tuple[tuple[range, ...], ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Block":
        return cls(tuple((range(length),) for length in shape))

    @classmethod
    def of(cls, placement: Placement) -> "Block":
        runs = list(cls.whole(placement.shape).runs)
        runs[placement.dim] = placement.ranges
        return cls(tuple(runs))

    @classmethod
    def from_json(cls, node: Any) -> "Block":
        return cls(tuple(tuple(range(*run) for run in runs) for runs in node))

    def to_json(self) -> Any:
        return [[[run.start, run.stop, run.step] for run in runs] for runs in self.runs]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(sum(map(len, runs)) for runs in self.runs)

    def overlaps(self, other: "Block") -> Iterator[tuple[Index, Index]]:
        """Pairs of indices, into this block and into `other`, that select the same elements."""
        by_dimension = [list(_overlaps(*pair)) for pair in zip(self.runs, other.runs, strict=True)]
        for pairs in itertools.product(*by_dimension):
            yield tuple(own for own, _ in pairs), tuple(theirs for _, theirs in pairs)


def _overlaps(first: Sequence[range], second: Sequence[range]) -> Iterator[tuple[slice, slice]]:
    for (a, a_offset), (b, b_offset) in itertools.product(_placed(first), _placed(second)):
        if common := _intersection(a, b):
            yield _within(a, a_offset, common), _within(b, b_offset, common)


def _placed(runs: Sequence[range]) -> Iterator[tuple[range, int]]:
    """Each run, with the position at which it starts in the block."""
    return zip(runs, itertools.accumulate(map(len, runs), initial=0), strict=False)


def _intersection(a: range, b: range) -> range:
    step = math.lcm(a.step, b.step)
    # Once b has begun, the pattern repeats every `step`.
    one_period = a[len(range(a.start, b.start, a.step)) :][: step // a.step]
    first = next((index for index in one_period if index in b), None)
    return range(0) if first is None else range(first, min(a.stop, b.stop), step)


def _within(run: range, offset: int, part: range) -> slice:
    start, last = offset + run.index(part[0]), offset + run.index(part[-1])
    return slice(start, last + 1, part.step // run.step)
