"""Batch normalisation over all ranks' batches."""

from typing import Any

import tensorflow as tf

from hvd._common import explain, ops
from hvd._keras import default_keras, is_keras_3
from hvd._process_set import global_process_set
from hvd._runtime import recovery, size
from hvd.tensorflow._ops import kernels, reduce_dense
from hvd.tensorflow.compression import Compression

__all__ = ["SyncBatchNormalization"]

_keras = default_keras()


class SyncBatchNormalization(_keras.layers.BatchNormalization):  # type: ignore[name-defined]
    """Keras's `BatchNormalization`, with the statistics of all ranks' samples.

    The ranks' batches may differ in size or be empty, as a joined rank's is. Raises `ValueError`
    unless `fused` is false, or if the ranks use a Keras backend other than TensorFlow.
    """

    def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
        self._check_unfused(fused)
        if not kwargs.get("name"):
            kwargs["name"] = "sync_batch_normalization"
        if is_keras_3(_keras):
            super().__init__(**kwargs)
            self.supports_jit = False
        else:
            super().__init__(fused=False, **kwargs)

    @staticmethod
    def _check_unfused(fused: bool | None) -> None:
        if fused or fused is None:
            problem = f"fused is {fused}, but a fused kernel hides its statistics. Pass False."
            raise ValueError(explain("SyncBatchNormalization", problem))

    def _moments(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if size() == 1 and not recovery.may_resize():
            return super()._moments(inputs, *args, **kwargs)
        if (backend := _keras.backend.backend()) != "tensorflow":
            problem = f"Keras's backend is {backend}. Set KERAS_BACKEND to tensorflow."
            raise ValueError(explain("SyncBatchNormalization", problem))
        if is_keras_3(_keras):
            return _shared_moments(inputs, self._reduction_axes, False, *args, **kwargs)
        return _shared_moments(inputs, *args, **kwargs)


def _shared_moments(
    inputs: Any, axes: list[int], keep_dims: bool, mask: Any = None
) -> tuple[Any, Any]:
    """The mean and variance of all ranks' unmasked inputs, with exact derivatives."""

    def total(tensor: Any) -> Any:
        kept = tensor if mask is None else tf.where(mask, tensor, tf.zeros_like(tensor))
        return tf.cast(tf.reduce_sum(kept, axes, keepdims=True), tf.float64)

    if mask is None:
        count = tf.cast(tf.reduce_prod(tf.gather(tf.shape(inputs, tf.int64), axes)), tf.float64)
    else:
        mask = tf.cast(mask, tf.bool)[..., tf.newaxis]
        count = total(tf.ones_like(inputs, tf.int64))
    # A large mean would cancel all the digits of a float32 variance. So the sums are of distances
    # from this rank's mean, and are moved to the origin in float64.
    centre = tf.stop_gradient(tf.cast(tf.math.divide_no_nan(total(inputs), count), inputs.dtype))
    distances, shift = inputs - centre, tf.cast(centre, tf.float64)
    first, second = total(distances), total(tf.square(distances))
    own = [count, first + count * shift, second + shift * (2 * first + count * shift)]
    with kernels.outside_name_scopes():
        arguments = Compression.none, ops.Sum, (1, 1), "SyncBatchNorm", global_process_set
        all_count, *sums = reduce_dense("Allreduce", own, *arguments)
    mean, mean_square = (tf.math.divide_no_nan(each, all_count) for each in sums)
    moments = mean, tf.maximum(mean_square - tf.square(mean), 0)
    mean, variance = (
        tf.cast(m if keep_dims else tf.squeeze(m, axes), inputs.dtype) for m in moments
    )
    return mean, variance
