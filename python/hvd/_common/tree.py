"""An allgather for ranks that can only talk in pairs."""

from collections.abc import Callable
from typing import Any


def tree_allgather(
    index: int,
    size: int,
    value: object,
    tell: Callable[[int, list[Any]], object],
    hear: Callable[[int], list[Any]],
) -> list[Any]:
    """Up a binomial tree and down again: 2 log2(n) steps."""
    spans = [1 << k for k in range(size.bit_length()) if index % (2 << k) == 0]
    children = [index + span for span in spans if index + span < size]
    values = [value]
    for child in children:
        values += hear(child)
    if index:
        parent = index & (index - 1)
        tell(parent, values)
        values = hear(parent)
    for child in reversed(children):
        tell(child, values)
    return values
