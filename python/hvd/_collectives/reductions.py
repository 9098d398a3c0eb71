"""The public forms of allreduce."""

from collections.abc import Iterable
from typing import Any, TypeVar

from hvd import _arrays, _sparse
from hvd._collectives import requests
from hvd._collectives.handles import issue, only
from hvd._collectives.sparse import sparse_allreduce
from hvd._common import ops
from hvd._compression import Compression
from hvd._core import shortcut
from hvd._process_set import ProcessSet, global_process_set

T = TypeVar("T")


def allreduce(
    tensor: T,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    device_dense: object = "",
    device_sparse: object = "",
) -> T:
    """Combine `tensor` over the ranks, element by element, and return the result on all of them.

    The result is `postscale_factor * op(prescale_factor * tensor)`; `op` is Average by default.
    Calls are paired by `name`, or else by their order. Of IndexedSlices and sparse tensors, all
    ranks' entries are gathered instead.

    `device_dense` and `device_sparse`, such as "cpu" or "cuda", say where the work on that layout
    runs; by default, where the tensor is. The result is on the tensor's device either way.
    """
    op = ops.resolve("allreduce", op, average)
    terms = name, op, prescale_factor, postscale_factor, process_set
    result: T
    if device_dense != "" or device_sparse != "":
        result = _arrays.run_on(
            "allreduce",
            device_dense,
            device_sparse,
            tensor,
            lambda moved: allreduce(moved, None, name, compression, *terms[1:]),
        )
    elif _sparse.is_sparse(tensor):
        result = sparse_allreduce(tensor, *terms, blocking=True).result()
    else:
        sent, context = compression.compress(tensor)
        reduced = shortcut.allreduce(sent, *terms)
        if reduced is None:
            (reduced,) = requests.allreduce([sent], *terms, blocking=True).result()
        result = compression.decompress(reduced, context)
    return result


def allreduce_(
    tensor: T,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> T:
    """`allreduce` into `tensor` itself, which is returned."""
    op = ops.resolve("allreduce", op, average)
    if (
        shortcut.allreduce_(tensor, name, op, prescale_factor, postscale_factor, process_set)
        is None
    ):
        terms = name, op, prescale_factor, postscale_factor, process_set
        requests.allreduce([tensor], *terms, in_place=True, blocking=True).result()
    return tensor


def allreduce_async(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start an `allreduce` and return a handle. Leave `tensor` unchanged until `synchronize`."""
    op = ops.resolve("allreduce", op, average)
    terms = name, op, prescale_factor, postscale_factor, process_set
    if _sparse.is_sparse(tensor):
        return issue(sparse_allreduce(tensor, *terms))
    return issue(
        shortcut.allreduce_async(tensor, *terms) or requests.allreduce([tensor], *terms).then(only)
    )


def allreduce_async_(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start an `allreduce_` and return a handle. Leave `tensor` alone until `synchronize`."""
    op = ops.resolve("allreduce", op, average)
    terms = name, op, prescale_factor, postscale_factor, process_set
    return issue(
        shortcut.allreduce_async_(tensor, *terms)
        or requests.allreduce([tensor], *terms, in_place=True).then(only)
    )


def grouped_allreduce(
    tensors: Iterable[T],
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[T]:
    """`allreduce` of several dense tensors as one request. Their dtypes may differ."""
    op = ops.resolve("allreduce", op, average)
    terms = name, op, prescale_factor, postscale_factor, process_set
    return requests.run_compressed(
        compression,
        tensors,
        lambda sent: requests.allreduce(sent, *terms, grouped=True, blocking=True),
    )


def grouped_allreduce_(
    tensors: Iterable[T],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> tuple[T, ...]:
    """`grouped_allreduce` into the tensors themselves, which are returned."""
    op = ops.resolve("allreduce", op, average)
    terms = name, op, prescale_factor, postscale_factor, process_set
    pending = requests.allreduce(tensors, *terms, in_place=True, grouped=True, blocking=True)
    return tuple(pending.result())


def grouped_allreduce_async(
    tensors: Iterable[Any],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `grouped_allreduce` and return one handle, whose result is a tuple."""
    op = ops.resolve("allreduce", op, average)
    terms = name, op, prescale_factor, postscale_factor, process_set
    return issue(requests.allreduce(tensors, *terms, grouped=True).then(tuple))


def grouped_allreduce_async_(
    tensors: Iterable[Any],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `grouped_allreduce_` and return one handle, whose result is a tuple."""
    op = ops.resolve("allreduce", op, average)
    terms = name, op, prescale_factor, postscale_factor, process_set
    return issue(requests.allreduce(tensors, *terms, in_place=True, grouped=True).then(tuple))
