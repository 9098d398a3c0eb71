"""The collectives' gradients, by Horovod's rules. Importing this registers them."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from hvd._common import explain, ops
from hvd.tensorflow._ops import kernels

tf.no_gradient("HorovodJoin")
tf.no_gradient("HorovodQuery")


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
        factors = {"prescale_factor": 1.0, "postscale_factor": 1.0}
        return self.run("Allreduce", self.gradients, reduce_op=ops.Average, **factors)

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
    """The same reduction, of the gradients."""
    backward = _Backward(op, gradients)
    arguments = {
        key: op.get_attr(key) for key in ("reduce_op", "prescale_factor", "postscale_factor")
    }
    return backward.result(backward.run("Allreduce", backward.gradients, **arguments))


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
    unsent = tf.zeros_like(op.inputs[0][tf.shape(returned)[0] :])
    return backward.result([tf.concat([returned, unsent], axis=0)])


@tf.RegisterGradient("HorovodReducescatter")
def _reducescatter(op: Any, *gradients: Any) -> list[Any]:
    """All ranks' gradients, scaled; for Sum, by the number of ranks too."""
    if (reduce_op := op.get_attr("reduce_op")) not in (ops.Average, ops.Sum):
        problem = f"op={ops.NAMES[reduce_op]} has no gradient. Use Sum, or tf.stop_gradient."
        raise NotImplementedError(explain("reducescatter", problem))
    backward = _Backward(op, gradients)
    scale = tf.constant(op.get_attr("prescale_factor"), tf.float32)
    scale = tf.cast(scale, tf.float64) * tf.cast(op.get_attr("postscale_factor"), tf.float64)
    if reduce_op == ops.Sum:
        scale *= tf.cast(kernels.query("size", None, backward.process_set_id), tf.float64)
    scaled = [gradient * tf.cast(scale, gradient.dtype) for gradient in backward.gradients]
    return backward.result(backward.run("Allgather", scaled))
