"""The public forms of reduce, gather and scatter."""

from typing import Any, TypeVar

from hvd import _core
from hvd._collectives.handles import Finish, issue
from hvd._common import Average, ops
from hvd._process_set import ProcessSet, engine_of, global_process_set

T = TypeVar("T")


def reduce(
    tensor: T,
    root_rank: int,
    name: str | None = None,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> T | None:
    """Return on the root what `allreduce` would, at the same cost. The other ranks get None."""
    engine = engine_of(process_set, "reduce")
    options = name, ops.resolve("reduce", op), prescale_factor, postscale_factor
    result: T = engine.run_one("reduce", tensor, None, *options, root=root_rank)
    return result if engine.global_rank == root_rank else None


def reduce_async(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `reduce` and return a handle."""
    engine = engine_of(process_set, "reduce")
    options = name, ops.resolve("reduce", op), prescale_factor, postscale_factor
    work = engine.submit_one("reduce", tensor, None, *options, root=root_rank)
    return issue(work, _for_root(engine, root_rank))


def gather(
    tensor: T,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: T | None = None,
) -> T | None:
    """Return on the root what `allgather` would. The other ranks get None, and ignore `out`."""
    engine = engine_of(process_set, "gather")
    is_root = engine.global_rank == root_rank
    result: T = engine.run_one("gather", tensor, out if is_root else None, name, root=root_rank)
    return result if is_root else None


def gather_async(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Any = None,
) -> int:
    """Start a `gather` and return a handle."""
    engine = engine_of(process_set, "gather")
    is_root = engine.global_rank == root_rank
    work = engine.submit_one("gather", tensor, out if is_root else None, name, root=root_rank)
    return issue(work, _for_root(engine, root_rank))


def scatter(
    tensor: T,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: T | None = None,
) -> T:
    """Divide the rows of the root's tensor among the ranks, and return this rank's share.

    Where the rows do not divide evenly, the first ranks get one more. The other ranks' tensors give
    only the dtype, the device and the shape of a row, so they need no rows.
    """
    share: T = engine_of(process_set, "scatter").run_one(
        "scatter", tensor, out, name, root=root_rank
    )
    return share


def scatter_async(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Any = None,
) -> int:
    """Start a `scatter` and return a handle."""
    engine = engine_of(process_set, "scatter")
    return issue(engine.submit_one("scatter", tensor, out, name, root=root_rank))


def _for_root(engine: _core.Engine, root_rank: int) -> Finish | None:
    return None if engine.global_rank == root_rank else lambda _: None
