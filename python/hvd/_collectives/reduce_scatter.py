"""The public forms of reducescatter."""

from collections.abc import Iterable
from typing import Any, TypeVar

from hvd._collectives.handles import issue
from hvd._common import Average, Sum, explain, ops
from hvd._compression import Compression, NoneCompressor, run_compressed
from hvd._process_set import ProcessSet, engine_of, global_process_set

T = TypeVar("T")


def reducescatter(
    tensor: T,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = ops.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    out: T | None = None,
) -> T:
    """Reduce as `allreduce` does, and return this rank's share of the rows.

    The shares are consecutive. Where the rows do not divide evenly, the first ranks get one more.
    `out` cannot be combined with `compression`.
    """
    result: T
    if compression is not NoneCompressor:
        if out is not None:
            problem = "a compressed result cannot be written to out. Drop one of the two."
            raise ValueError(explain("reducescatter", problem))
        sent, context = compression.compress(tensor)
        options = op, process_set, prescale_factor, postscale_factor
        result = compression.decompress(
            reducescatter(sent, name, NoneCompressor, *options), context
        )
        return result
    if not (op is Sum or op is Average):  # as in `allreduce_`
        op = ops.resolve("reducescatter", op)
    engine = engine_of(process_set, "reducescatter")
    result = engine.run_one(
        "reducescatter", tensor, out, name, op, prescale_factor, postscale_factor
    )
    return result


def reducescatter_async(
    tensor: Any,
    name: str | None = None,
    op: int = ops.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    out: Any = None,
) -> int:
    """Start a `reducescatter` and return a handle."""
    options = name, ops.resolve("reducescatter", op), prescale_factor, postscale_factor
    engine = engine_of(process_set, "reducescatter")
    return issue(engine.submit_one("reducescatter", tensor, out, *options))


def grouped_reducescatter(
    tensors: Iterable[T],
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = ops.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[T]:
    """`reducescatter` several tensors as one request, and return a list."""
    options = name, ops.resolve("reducescatter", op), prescale_factor, postscale_factor
    engine = engine_of(process_set, "reducescatter")
    return run_compressed(
        compression,
        tensors,
        lambda sent: engine.run("reducescatter", sent, None, *options, grouped=True),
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
    options = name, ops.resolve("reducescatter", op), prescale_factor, postscale_factor
    engine = engine_of(process_set, "reducescatter")
    return issue(engine.submit("reducescatter", list(tensors), None, *options, grouped=True), tuple)
