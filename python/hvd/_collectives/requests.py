"""Turns arrays into requests to the core, and the core's results back into arrays.

Collectives end here unless `_core.shortcut` takes them. Each function submits without waiting, and
its Pending yields one result for each of the `tensors`. `blocking` promises that the caller waits
at once, so no other thread need be woken for the request. `grouped` tensors must share a device.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from hvd._collectives.handles import Pending
from hvd._collectives.operands import Operands, same_shape
from hvd._common import explain
from hvd._process_set import ProcessSet, engine_of

T = TypeVar("T")


def allreduce(
    tensors: Iterable[Any],
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    *,
    in_place: bool = False,
    grouped: bool = False,
    blocking: bool = False,
) -> Pending:
    engine = engine_of(process_set, "allreduce")
    given = list(tensors)
    # Tied weights list a tensor twice, and in place it must be reduced once.
    distinct = {id(tensor): tensor for tensor in given}.values() if in_place else given
    operands = Operands("allreduce", distinct, same_shape, in_place=in_place, grouped=grouped)
    request = engine.allreduce(
        operands.inputs, operands.targets, name, op, prescale, postscale, grouped, blocking
    )
    pending = Pending(request, operands.results)
    return pending.then(lambda _: given) if in_place else pending


def reducescatter(
    tensors: Iterable[Any],
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    *,
    grouped: bool = False,
    blocking: bool = False,
) -> Pending:
    engine = engine_of(process_set, "reducescatter")

    def own_share(shape: Sequence[int]) -> Sequence[int]:
        # The core refuses a 0-d tensor, in the same words for every front end.
        return (engine.own_rows(shape[0]), *shape[1:]) if shape else ()

    operands = Operands("reducescatter", tensors, own_share, grouped=grouped)
    request = engine.reducescatter(
        operands.inputs, operands.targets, name, op, prescale, postscale, grouped, blocking
    )
    return Pending(request, operands.results)


def allgather(
    tensors: Iterable[Any],
    name: str | None,
    process_set: ProcessSet,
    *,
    grouped: bool = False,
    joinable: bool = False,
    blocking: bool = False,
) -> Pending:
    """`joinable` lets the request run while ranks have joined; those contribute no rows."""
    engine = engine_of(process_set, "allgather")
    operands = Operands("allgather", tensors, grouped=grouped)
    request = engine.allgather(operands.inputs, name, joinable, grouped, blocking)
    return Pending(request, partial(operands.gathered, request))


def broadcast(
    tensors: Iterable[Any],
    root_rank: int,
    name: str | None,
    process_set: ProcessSet,
    *,
    in_place: bool = False,
    blocking: bool = False,
) -> Pending:
    engine = engine_of(process_set, "broadcast")
    operands = Operands("broadcast", tensors, same_shape, in_place=in_place)
    request = engine.broadcast(operands.inputs, operands.targets, name, root_rank, blocking)
    return Pending(request, operands.results)


def alltoall(
    tensor: Any, splits: Any, name: str | None, process_set: ProcessSet, *, blocking: bool = False
) -> Pending:
    """Yields the received tensor, and how many of its rows came from each rank."""
    engine = engine_of(process_set, "alltoall")
    operands = Operands("alltoall", [tensor])
    request = engine.alltoall(operands.inputs, name, _listed_splits(splits), blocking)

    def finish() -> tuple[Any, Any]:
        (received,) = operands.gathered(request)
        return received, operands.adapters[0].counts(request.received_splits, like=splits)

    return Pending(request, finish)


def _listed_splits(splits: Any) -> list[int]:
    if splits is None:
        return []
    try:
        return list(map(operator.index, splits.tolist() if hasattr(splits, "tolist") else splits))
    except TypeError:
        problem = f"splits is {splits!r}. Pass one integer for each rank."
        raise ValueError(explain("alltoall", problem)) from None


def run_compressed(
    compression: Any, tensors: Iterable[T], start: Callable[[list[Any]], Pending]
) -> list[T]:
    """Compress `tensors`, run the collective that `start` submits, and decompress its results."""
    compressed = [compression.compress(tensor) for tensor in tensors]
    results = start([sent for sent, _ in compressed]).result()
    return [
        compression.decompress(result, context)
        for result, (_, context) in zip(results, compressed, strict=True)
    ]
