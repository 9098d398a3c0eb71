"""The collectives' gradients, by Horovod's rules. Importing this registers them."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import forwardprop

from hvd._common import explain, ops
from hvd.tensorflow._ops import kernels

tf.no_gradient("HorovodJoin")
tf.no_gradient("HorovodQuery")

_UNSCALED = {"prescale_factor": 1.0, "postscale_factor": 1.0}


class _Backward:
    """The backward pass of one op, for those of its tensors that have gradients."""

    def __init__(self, op: Any, gradients: Sequence[Any]) -> None:
        self._op = op
        self._count = len(op.inputs)
        self._positions = [
            position
            for position, tensor in enumerate(op.inputs)
            if tensor.dtype.is_floating or tensor.dtype.is_complex
        ]
        self.process_set_id = int(op.get_attr("process_set_id"))
        self.inputs = [op.inputs[position] for position in self._positions]
        # Every rank must send every tensor, whichever results it went on to use.
        self.gradients = [
            tf.zeros_like(op.outputs[i])
            if gradients[i] is None
            else tf.convert_to_tensor(gradients[i])
            for i in self._positions
        ]

    def run(self, kind: str, tensors: Sequence[Any], **arguments: Any) -> list[Any]:
        """A collective that pairs with the backward pass of the same forward op on other ranks."""
        if not tensors:
            return []
        name = getattr(self._op, "name", None) or "Horovod"
        if self._ignores_scopes():
            name = name.rpartition("/")[2]
        with kernels.outside_name_scopes():
            name = f"{name.replace('/', '_')}_grad"
            return kernels.collective(kind, tensors, name, self.process_set_id, **arguments)

    def average(self) -> list[Any]:
        return self.run("Allreduce", self.gradients, reduce_op=ops.Average, **_UNSCALED)

    def result(self, gradients: Sequence[Any]) -> list[Any]:
        by_position = dict(zip(self._positions, gradients, strict=False))
        return [by_position.get(position) for position in range(self._count)]

    def _ignores_scopes(self) -> bool:
        try:
            return bool(self._op.get_attr("ignore_name_scope"))
        except KeyError:  # an eager op lists only the attributes that it was given
            return False


@tf.RegisterGradient("HorovodAllreduce")
def _allreduce(op: Any, *gradients: Any) -> list[Any]:
    """The same sum or average, of the gradients. A minimum's or maximum's go to where it lies."""
    reduce_op = op.get_attr("reduce_op")
    if reduce_op in (ops.Product, ops.Adasum):
        raise _no_gradient("allreduce", reduce_op)
    backward = _Backward(op, gradients)
    factors = {key: op.get_attr(key) for key in ("prescale_factor", "postscale_factor")}
    is_linear = reduce_op in (ops.Average, ops.Sum)
    totals = backward.run(
        "Allreduce", backward.gradients, reduce_op=reduce_op if is_linear else ops.Sum, **factors
    )
    if is_linear:
        return backward.result(totals)
    sign = -1 if factors["prescale_factor"] < 0 else 1
    values = [tf.stop_gradient(sign * tensor) for tensor in backward.inputs]
    extremes = backward.run("Allreduce", values, reduce_op=reduce_op, **_UNSCALED)
    own = [tf.cast(tf.equal(*pair), tf.int32) for pair in zip(values, extremes, strict=True)]
    ties = backward.run("Allreduce", own, reduce_op=ops.Sum, **_UNSCALED)
    shares = zip(totals, own, ties, strict=True)  # equal ones, as in tf.reduce_max
    return backward.result([total * tf.cast(a / b, total.dtype) for total, a, b in shares])


@tf.RegisterGradient("HorovodAllgather")
def _allgather(op: Any, *gradients: Any) -> list[Any]:
    """This rank's rows of the average gradient."""
    backward = _Backward(op, gradients)
    if not backward.inputs:
        return backward.result([])
    rows = tf.stack([tf.shape(tensor, tf.int64)[0] for tensor in backward.inputs])
    rank = tf.reshape(kernels.query("rank"), [1])
    all_rows, ranks = backward.run("Allgather", [rows[tf.newaxis], rank])
    first = tf.reduce_sum(tf.boolean_mask(all_rows, ranks < rank), axis=0)
    averages = backward.average()
    return backward.result([g[first[i] : first[i] + rows[i]] for i, g in enumerate(averages)])


@tf.RegisterGradient("HorovodBroadcast")
def _broadcast(op: Any, *gradients: Any) -> list[Any]:
    """The average gradient on the root, and zeros elsewhere."""
    backward = _Backward(op, gradients)
    is_root = tf.equal(kernels.query("rank"), op.get_attr("root_rank"))
    return backward.result([tf.where(is_root, g, tf.zeros_like(g)) for g in backward.average()])


@tf.RegisterGradient("HorovodAlltoall")
def _alltoall(op: Any, *gradients: Any) -> list[Any]:
    """Each row's gradient goes back to its sender. Rows that were not sent get zeros."""
    backward = _Backward(op, gradients)
    if not backward.inputs:
        return backward.result([])
    returned, _ = backward.run("Alltoall", backward.gradients, splits=op.outputs[1])
    unsent = tf.zeros_like(op.inputs[0][tf.shape(returned)[0] :], returned.dtype)
    return backward.result([tf.concat([returned, unsent], axis=0)])


@tf.RegisterGradient("HorovodReducescatter")
def _reducescatter(op: Any, *gradients: Any) -> list[Any]:
    """All ranks' gradients, scaled; for Sum, by the number of ranks too."""
    if (reduce_op := op.get_attr("reduce_op")) not in (ops.Average, ops.Sum):
        raise _no_gradient("reducescatter", reduce_op)
    backward = _Backward(op, gradients)
    scale = tf.constant(op.get_attr("prescale_factor"), tf.float32)
    scale = tf.cast(scale, tf.float64) * tf.cast(op.get_attr("postscale_factor"), tf.float64)
    if reduce_op == ops.Sum:
        scale *= tf.cast(kernels.query("size", None, backward.process_set_id), tf.float64)
    scaled = [gradient * tf.cast(scale, gradient.dtype) for gradient in backward.gradients]
    return backward.result(backward.run("Allgather", scaled))


def _no_gradient(operation: str, reduce_op: int) -> NotImplementedError:
    problem = f"op={ops.NAMES[reduce_op]} has no gradient. Use Sum, or tf.stop_gradient."
    return NotImplementedError(explain(operation, problem))


def _move_tangents(kind: str, flat: Sequence[Any], inputs: Any, _: Any, tangents: Any) -> list[Any]:
    """Forward mode. TensorFlow would transpose the gradient, which is an average for these."""
    given = dict(zip(flat[::2], flat[1::2], strict=True))
    root = {"root_rank": given["root_rank"]} if kind == "Broadcast" else {}
    sent = [tf.zeros_like(x) if t is None else t for x, t in zip(inputs, tangents, strict=True)]
    return kernels.collective(kind, sent, f"Horovod{kind}_jvp", given["process_set_id"], **root)


for _kind in ("Allgather", "Broadcast"):
    forwardprop._SPECIAL_CASES[f"Horovod{_kind}"] = functools.partial(_move_tangents, _kind)
