"""The public forms of the collectives that do no arithmetic."""

from collections.abc import Iterable
from typing import Any, TypeVar

from hvd import _frameworks
from hvd._arrays import gpu
from hvd._collectives import requests
from hvd._collectives.handles import issue, only
from hvd._core import shortcut
from hvd._process_set import ProcessSet, engine_of, global_process_set

T = TypeVar("T")


def allgather(
    tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
) -> T:
    """All ranks' tensors, concatenated in rank order along dimension 0, whose length may differ."""
    gathered = shortcut.allgather(tensor, name, process_set)
    if gathered is None:
        (gathered,) = requests.allgather([tensor], name, process_set, blocking=True).result()
    return gathered


def allgather_async(
    tensor: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start an `allgather` and return a handle."""
    return issue(requests.allgather([tensor], name, process_set).then(only))


def grouped_allgather(
    tensors: Iterable[T], name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[T, ...]:
    """`allgather` of several tensors as one request."""
    pending = requests.allgather(tensors, name, process_set, grouped=True, blocking=True)
    return tuple(pending.result())


def grouped_allgather_async(
    tensors: Iterable[Any], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start a `grouped_allgather` and return one handle, whose result is a tuple."""
    return issue(requests.allgather(tensors, name, process_set, grouped=True).then(tuple))


def broadcast(
    tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> T:
    """A copy of the root's tensor. `root_rank` is a global rank, also in a process set."""
    terms = root_rank, name, process_set
    copy = shortcut.broadcast(tensor, *terms)
    if copy is None:
        (copy,) = requests.broadcast([tensor], *terms, blocking=True).result()
    return copy


def broadcast_(
    tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> T:
    """`broadcast` into `tensor` itself, which is returned."""
    terms = root_rank, name, process_set
    if shortcut.broadcast_(tensor, *terms) is None:
        requests.broadcast([tensor], *terms, in_place=True, blocking=True).result()
    return tensor


def broadcast_async(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `broadcast` and return a handle."""
    return issue(requests.broadcast([tensor], root_rank, name, process_set).then(only))


def broadcast_async_(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `broadcast_` and return a handle."""
    pending = requests.broadcast([tensor], root_rank, name, process_set, in_place=True)
    return issue(pending.then(only))


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send `splits[j]` consecutive rows to rank j, and return what arrives, in rank order.

    Without `splits` the parts are equal. With them, the result is `(tensor, received_splits)`.
    """
    if splits is None and (received := shortcut.alltoall(tensor, name, process_set)) is not None:
        return received
    pair = requests.alltoall(tensor, splits, name, process_set, blocking=True).result()
    return pair[0] if splits is None else pair


def alltoall_async(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start an `alltoall` and return a handle, whose result is `(tensor, received_splits)`."""
    return issue(requests.alltoall(tensor, splits, name, process_set))


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Return once every member has called this. Earlier asynchronous calls are not awaited."""
    engine_of(process_set, "barrier").barrier()


def join(device: int = -1) -> int:
    """Declare this rank out of data, and return the last rank to do so, once all have.

    Meanwhile this rank adds zeros to the others' allreduces, and no rows to their optimizers'
    sparse gradients. `device` is the index of the GPU for them, which only a rank that has yet to
    use its GPU need pass.
    """
    engine = engine_of(global_process_set, "join")
    gpu.prepare_to_join(device)
    last = engine.join()
    for gradients in _frameworks.load_in_use("gradients"):
        gradients.after_join()
    return last
