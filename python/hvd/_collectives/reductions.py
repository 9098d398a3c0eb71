"""The public forms of allreduce."""

from collections.abc import Iterable
from typing import Any, TypeVar

from hvd import _arrays, _sparse
from hvd._collectives.handles import issue
from hvd._collectives.sparse import as_allgather
from hvd._common import Average, Sum, ops
from hvd._compression import Compression, run_compressed
from hvd._process_set import ProcessSet, engine_of, global_process_set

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

    The result is `postscale_factor * op(prescale_factor * tensor)`. `op` is `Average` by default,
    and `average` is Horovod's deprecated way to choose it or `Sum`. `compression` is one of
    `Compression`.

    - float16 and bfloat16 are added in float32. Within a host, and for small tensors, the sum is
      rounded once; otherwise at each hop between hosts. A rounding is within 2⁻¹¹ of the partial
      sum for float16, and 2⁻⁸ for bfloat16. NCCL rounds at each hop, within a host too.
    - Integers keep their dtype: `Sum` and `Product` wrap, and `Average` truncates toward zero.
      A prescaled value is first truncated and clamped to the dtype.
    - For bool, `Sum` is "any" and `Product` is "all". It takes no `Average` and no scale factors.
    - Complex numbers have no `Min` or `Max`. The bitwise ops take only integers and bool.
    - `Adasum` needs floats, the global process set, and a number of ranks (under NCCL, of hosts)
      that is a power of two.
    - For `IndexedSlices` or a sparse torch tensor, all ranks' entries are gathered, uncompressed.
      The op is `Sum`, or `Average`, which divides the values by the number of ranks.

    `device_dense` and `device_sparse`, such as "cpu" or "cuda", say where the work on that layout
    runs; by default, where the tensor is. The result is on the tensor's device either way.
    """
    op = ops.resolve("allreduce", op, average)
    result: T
    if device_dense != "" or device_sparse != "":
        options = name, compression, op, prescale_factor, postscale_factor, process_set
        result = _arrays.run_on(
            "allreduce",
            device_dense,
            device_sparse,
            tensor,
            lambda moved: allreduce(moved, None, *options),
        )
        return result
    engine = engine_of(process_set, "allreduce")
    if _sparse.is_sparse(tensor):
        parts, finish = as_allgather(tensor, op, prescale_factor, postscale_factor, engine.size)
        result = finish(engine.run("allgather", parts, None, name))
        return result
    sent, context = compression.compress(tensor)
    reduced = engine.run_one("allreduce", sent, None, name, op, prescale_factor, postscale_factor)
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
    # The core takes these three as they are. `resolve` would be a twentieth of a small call.
    if average is not None or not (op is Sum or op is None or op is Average):
        op = ops.resolve("allreduce", op, average)
    engine = engine_of(process_set, "allreduce")
    engine.run_one("allreduce", tensor, tensor, name, op, prescale_factor, postscale_factor)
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
    engine = engine_of(process_set, "allreduce")
    if _sparse.is_sparse(tensor):
        parts, finish = as_allgather(tensor, op, prescale_factor, postscale_factor, engine.size)
        return issue(engine.submit("allgather", parts, None, name), finish)
    return issue(
        engine.submit_one("allreduce", tensor, None, name, op, prescale_factor, postscale_factor)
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
    if average is not None or not (op is Sum or op is None or op is Average):
        op = ops.resolve("allreduce", op, average)
    engine = engine_of(process_set, "allreduce")
    return issue(
        engine.submit_one("allreduce", tensor, tensor, name, op, prescale_factor, postscale_factor)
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
    """`allreduce` several dense tensors as one request, and return a list. Dtypes may differ."""
    op = ops.resolve("allreduce", op, average)
    engine = engine_of(process_set, "allreduce")
    options = name, op, prescale_factor, postscale_factor
    return run_compressed(
        compression,
        tensors,
        lambda sent: engine.run("allreduce", sent, None, *options, grouped=True),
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
    """`grouped_allreduce` into the tensors themselves, which are returned as a tuple."""
    op = ops.resolve("allreduce", op, average)
    engine = engine_of(process_set, "allreduce")
    both = list(tensors)
    options = name, op, prescale_factor, postscale_factor
    return tuple(engine.run("allreduce", both, both, *options, grouped=True))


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
    engine = engine_of(process_set, "allreduce")
    options = name, op, prescale_factor, postscale_factor
    return issue(engine.submit("allreduce", list(tensors), None, *options, grouped=True), tuple)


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
    engine = engine_of(process_set, "allreduce")
    both = list(tensors)
    options = name, op, prescale_factor, postscale_factor
    return issue(engine.submit("allreduce", both, both, *options, grouped=True), tuple)
