"""The join context: what a training loop tells SyncBatchNorm about the pass under way.

A rank that has run out of batches must still take part in the model's collectives. So the loop
has it run a dummy batch, which must count for nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Context:
    absent: bool = False  # this rank's input, or in backward its gradient, is to count for nothing
    copies: int = 1  # how many ranks pass each batch


# Not a context variable, because autograd runs a GPU's backward pass on a thread of its own.
current = Context()


@contextmanager
def entered(context: Context) -> Iterator[None]:
    global current
    before, current = current, context
    try:
        yield
    finally:
        current = before
