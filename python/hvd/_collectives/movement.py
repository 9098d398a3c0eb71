"""The public forms of the collectives that do no arithmetic."""

import operator
from collections.abc import Iterable
from functools import partial
from typing import Any, TypeVar

from hvd import _frameworks
from hvd._arrays import adapter_of, gpu
from hvd._collectives.handles import issue
from hvd._common import explain
from hvd._process_set import ProcessSet, engine_of, global_process_set

T = TypeVar("T")


def allgather(
    tensor: T,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: T | None = None,
) -> T:
    """Concatenate all ranks' tensors along dimension 0, in rank order, and return that on all.

    The ranks may have different numbers of rows. The other dimensions and the dtype must agree.
    """
    engine = engine_of(process_set, "allgather")
    gathered: T = engine.run_one("allgather", tensor, out, name)
    return gathered


def allgather_async(
    tensor: Any,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Any = None,
) -> int:
    """Start an `allgather` and return a handle."""
    engine = engine_of(process_set, "allgather")
    return issue(engine.submit_one("allgather", tensor, out, name))


def grouped_allgather(
    tensors: Iterable[T], name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[T, ...]:
    """`allgather` several tensors as one request, and return a tuple."""
    engine = engine_of(process_set, "allgather")
    return tuple(engine.run("allgather", list(tensors), None, name, grouped=True))


def grouped_allgather_async(
    tensors: Iterable[Any], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start a `grouped_allgather` and return one handle, whose result is a tuple."""
    engine = engine_of(process_set, "allgather")
    return issue(engine.submit("allgather", list(tensors), None, name, grouped=True), tuple)


def broadcast(
    tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> T:
    """Return a copy of the root's tensor on every rank.

    All ranks pass a tensor of the same shape and dtype. `root_rank` is a global rank, also in a
    process set.
    """
    engine = engine_of(process_set, "broadcast")
    copy: T = engine.run_one("broadcast", tensor, None, name, root=root_rank)
    return copy


def broadcast_(
    tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> T:
    """`broadcast` into `tensor` itself, which is returned."""
    engine = engine_of(process_set, "broadcast")
    engine.run_one("broadcast", tensor, tensor, name, root=root_rank)
    return tensor


def broadcast_async(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `broadcast` and return a handle."""
    engine = engine_of(process_set, "broadcast")
    return issue(engine.submit_one("broadcast", tensor, None, name, root=root_rank))


def broadcast_async_(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `broadcast_` and return a handle."""
    engine = engine_of(process_set, "broadcast")
    return issue(engine.submit_one("broadcast", tensor, tensor, name, root=root_rank))


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Any = None,
) -> Any:
    """Send `splits[j]` consecutive rows to rank j, and return the rows that arrive, in rank order.

    Without `splits`, the rows are divided equally. With them, the result is `(tensor,
    received_splits)`, where the second has the number of rows that each rank sent here.
    """
    engine = engine_of(process_set, "alltoall")
    if splits is None:
        return engine.run_one("alltoall", tensor, out, name)
    outputs = None if out is None else [out]
    results = engine.run("alltoall", [tensor], outputs, name, splits=_listed(splits))
    return _with_counts(splits, results)


def alltoall_async(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Any = None,
) -> int:
    """Start an `alltoall` and return a handle, whose result is `(tensor, received_splits)`."""
    engine = engine_of(process_set, "alltoall")
    outputs = None if out is None else [out]
    work = engine.submit("alltoall", [tensor], outputs, name, splits=_listed(splits))
    return issue(work, partial(_with_counts, splits))


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Return once every member has called this. Earlier asynchronous calls are not awaited."""
    engine_of(process_set, "barrier").run("barrier", [])


def join(device: int = -1) -> int:
    """Declare this rank out of data, wait until all ranks have, and return the last to do so.

    Meanwhile this rank adds zeros to the others' allreduces, and no rows to their optimizers'
    sparse gradients. An `Average` still divides by the number of all ranks. An allgather,
    broadcast, alltoall or reducescatter raises `HorovodInternalError`.

    `device` is the index of the GPU for the zeros. Only a rank that has yet to use its GPU need
    pass it.
    """
    engine = engine_of(global_process_set, "join")
    gpu.prepare_to_join(device)

    def run() -> int:
        return int(engine.run("join", [])[0])

    for gradients in _frameworks.loaded("gradients"):
        run = partial(gradients.around_join, run)
    return run()


def _listed(splits: Any) -> list[int] | None:
    if splits is None:
        return None
    try:
        return list(map(operator.index, splits.tolist() if hasattr(splits, "tolist") else splits))
    except TypeError:
        problem = f"splits is {splits!r}. Pass one integer for each rank."
        raise ValueError(explain("alltoall", problem)) from None


def _with_counts(splits: Any, results: list[Any]) -> tuple[Any, Any]:
    received, counts = results
    return received, adapter_of("alltoall", received).counts(counts, like=splits)
