"""How things are shared out among ranks. A reducescatter shares its rows so too."""

import itertools
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def share_start(length: int, members: int, index: int) -> int:
    """Where member `index`'s run of `length` things starts. The first members get one more."""
    each, spare = divmod(length, members)
    return index * each + min(index, spare)


def split_list(l: Sequence[T], n: int) -> list[Sequence[T]]:  # noqa: E741 (Horovod's name)
    """`n` contiguous slices whose lengths differ by at most one, the longer ones first."""
    starts = [share_start(len(l), n, index) for index in range(n + 1)]
    return [l[start:end] for start, end in itertools.pairwise(starts)]
