"""The public forms of reducescatter."""

from collections.abc import Iterable
from typing import Any, TypeVar

from hvd._collectives import requests
from hvd._collectives.handles import issue, only
from hvd._common import ops
from hvd._compression import Compression
from hvd._core import shortcut
from hvd._process_set import ProcessSet, global_process_set

T = TypeVar("T")


def reducescatter(
    tensor: T,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = ops.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> T:
    """Reduce as `allreduce` does, and return this rank's share of the rows.

    The shares are consecutive. Where the rows do not divide evenly, the first ranks get one more.
    """
    terms = name, ops.resolve("reducescatter", op), prescale_factor, postscale_factor, process_set
    sent, context = compression.compress(tensor)
    reduced = shortcut.reducescatter(sent, *terms)
    if reduced is None:
        (reduced,) = requests.reducescatter([sent], *terms, blocking=True).result()
    result: T = compression.decompress(reduced, context)
    return result


def reducescatter_async(
    tensor: Any,
    name: str | None = None,
    op: int = ops.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Start a `reducescatter` and return a handle."""
    terms = name, ops.resolve("reducescatter", op), prescale_factor, postscale_factor, process_set
    return issue(requests.reducescatter([tensor], *terms).then(only))


def grouped_reducescatter(
    tensors: Iterable[T],
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = ops.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[T]:
    """`reducescatter` of several tensors as one request."""
    terms = name, ops.resolve("reducescatter", op), prescale_factor, postscale_factor, process_set
    return requests.run_compressed(
        compression,
        tensors,
        lambda sent: requests.reducescatter(sent, *terms, grouped=True, blocking=True),
    )


def grouped_reducescatter_async(
    tensors: Iterable[Any],
    name: str | None = None,
    op: int = ops.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Start a `grouped_reducescatter` and return one handle, whose result is a tuple."""
    terms = name, ops.resolve("reducescatter", op), prescale_factor, postscale_factor, process_set
    return issue(requests.reducescatter(tensors, *terms, grouped=True).then(tuple))
