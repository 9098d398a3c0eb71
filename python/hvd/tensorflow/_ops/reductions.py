"""allreduce and reducescatter."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from hvd import _runtime
from hvd._common import explain, ops
from hvd._gradients import check_adasum
from hvd._process_set import ProcessSet, global_process_set
from hvd.tensorflow._ops import kernels
from hvd.tensorflow._ops.provenance import note_by_hand, note_reduced
from hvd.tensorflow.compression import Compression, _for_tensorflow


def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """Combine `tensor` over the ranks, element by element, and return the result on all of them.

    The result is `postscale_factor * op(prescale_factor * tensor)`, where `op` is `Average` by
    default; `average` is Horovod's older way to choose it. The gradient of `Min` or `Max` goes to
    the ranks that hold the extreme, and `Product` and `Adasum` have none.

    - Of `IndexedSlices`, all ranks' rows are gathered. They take only `Average` or `Sum`, and no
      scale factors.
    - In a graph, ranks pair their calls by `name`, which includes the name scope unless
      `ignore_name_scope`. Eager calls are paired by their order.
    - `device_dense` and `device_sparse` place the ops around the collective, such as compression.
    """
    op = ops.resolve("allreduce", op, average)
    _check_known(process_set)
    arguments = (
        compression,
        op,
        prescale_factor,
        postscale_factor,
        process_set,
        ignore_name_scope,
        name,
    )
    return grouped_allreduce([tensor], None, device_dense, device_sparse, *arguments)[0]


def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    """`allreduce` of several tensors, the dense ones as one request. Their dtypes may differ."""
    op = ops.resolve("allreduce", op, average)
    _runtime.require_world("allreduce")
    factors = prescale_factor, postscale_factor
    results = list(tensors)
    dense = [i for i, tensor in enumerate(results) if not isinstance(tensor, tf.IndexedSlices)]
    if len(dense) < len(results) and not tf.executing_eagerly():
        _check_known(process_set)
    with kernels.on_device(device_sparse):
        for i, tensor in enumerate(results):
            if isinstance(tensor, tf.IndexedSlices):
                label = name and f"{name}_{i}"
                results[i] = reduce_slices(
                    tensor, op, factors, label, process_set, ignore_name_scope=ignore_name_scope
                )
    with kernels.on_device(device_dense):
        arguments = compression, op, factors, name, process_set
        sent = [results[i] for i in dense]
        reduced = reduce_dense("Allreduce", sent, *arguments, ignore_name_scope=ignore_name_scope)
    for i, tensor in zip(dense, reduced, strict=True):
        results[i] = tensor
    note_by_hand(results, process_set)
    return [note_reduced(result, process_set) for result in results]


def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = ops.Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """Reduce as `allreduce` does, and return this rank's share of the rows.

    The shares are consecutive. Where the rows do not divide evenly, the first ranks get one more.
    Only `Average` and `Sum` have a gradient.
    """
    arguments = device_dense, compression, op, process_set, prescale_factor, postscale_factor
    return grouped_reducescatter(
        [tensor], *arguments, name=name, ignore_name_scope=ignore_name_scope
    )[0]


def grouped_reducescatter(
    tensors: Sequence[Any],
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = ops.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    name: str | None = None,
    ignore_name_scope: bool = False,
) -> list[Any]:
    """`reducescatter` of several tensors as one request."""
    op = ops.resolve("reducescatter", op)
    tensors = [tf.convert_to_tensor(tensor) for tensor in tensors]
    if not tf.executing_eagerly() and any(tensor.shape.rank == 0 for tensor in tensors):
        problem = "a 0-d tensor has no rows to split. Give it a dimension."
        raise ValueError(explain("reducescatter", problem))
    arguments = compression, op, (prescale_factor, postscale_factor), name, process_set
    with kernels.on_device(device_dense):
        return reduce_dense(
            "Reducescatter", tensors, *arguments, ignore_name_scope=ignore_name_scope
        )


def reduce_dense(
    kind: str,
    tensors: Sequence[Any],
    compression: Any,
    op: int,
    factors: tuple[float, float],
    name: str | None,
    process_set: ProcessSet,
    **attributes: Any,
) -> list[Any]:
    """Compress `tensors`, run one op on them all, and decompress its results."""
    if not tensors:
        return []
    if op == ops.Adasum and kind == "Allreduce":
        check_adasum(process_set)
    compression = _for_tensorflow(compression)
    sent, contexts = zip(
        *(compression.compress(tf.convert_to_tensor(tensor)) for tensor in tensors), strict=True
    )
    attributes.update(prescale_factor=float(factors[0]), postscale_factor=float(factors[1]))
    results = kernels.collective(kind, sent, name, process_set, reduce_op=op, **attributes)
    # Or the engine's thread would hand each result's reader to TensorFlow's threads on its own.
    results = kernels.together(results)
    return [compression.decompress(*pair) for pair in zip(results, contexts, strict=True)]


def reduce_slices(
    slices: Any,
    op: int,
    factors: tuple[float, float],
    name: str | None,
    process_set: ProcessSet,
    **attributes: Any,
) -> Any:
    """All ranks' rows, with repeated indices left in."""
    if op not in (ops.Average, ops.Sum) or factors != (1, 1):
        problem = (
            f"IndexedSlices take Sum or Average and no scale factors, not {ops.NAMES[op]} with "
            f"factors {factors}. Make them dense; optimizers do so with sparse_as_dense=True."
        )
        raise NotImplementedError(explain("allreduce", problem))
    own_indices = tf.convert_to_tensor(slices.indices)
    parts = [slices.values, tf.cast(own_indices, tf.int64)]
    values, indices = kernels.collective("Allgather", parts, name, process_set, **attributes)
    if op == ops.Average:
        size = kernels.query("size", None, process_set.process_set_id or 0)
        values /= tf.cast(size, values.dtype)
    return tf.IndexedSlices(values, tf.cast(indices, own_indices.dtype), slices.dense_shape)


def _check_known(process_set: ProcessSet) -> None:
    """For the calls in which Horovod raises ValueError. In the others the kernel refuses."""
    number = getattr(process_set, "process_set_id", None)
    if number is not None and number not in _runtime.require_world("allreduce").sets:
        problem = f"no process set has the id {number}. Pass the set to init or add_process_set."
        raise ValueError(explain("allreduce", problem))
