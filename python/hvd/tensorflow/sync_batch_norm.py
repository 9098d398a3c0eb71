"""Batch normalisation over all ranks' batches."""

from typing import Any

import tensorflow as tf

from hvd._common import explain, ops
from hvd._keras import default_keras, is_keras_3
from hvd._runtime import size
from hvd.tensorflow._ops import allreduce, kernels

__all__ = ["SyncBatchNormalization"]

_keras = default_keras()


class SyncBatchNormalization(_keras.layers.BatchNormalization):  # type: ignore[name-defined]
    """Keras's BatchNormalization, with the statistics of all ranks.

    As in Horovod each rank counts equally, whatever the size of its batch.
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

    def _moments(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        mean, variance = super()._moments(*args, **kwargs)
        if size() == 1:
            return mean, variance
        # In float64, because a large mean would cancel all the digits of a float32 variance.
        own_mean = tf.cast(mean, tf.float64)
        own = tf.stack([own_mean, tf.cast(variance, tf.float64) + tf.square(own_mean)])
        with kernels.outside_name_scopes():
            first, second = tf.unstack(allreduce(own, op=ops.Average, name="SyncBatchNorm"), 2)
        shared_variance = tf.maximum(second - tf.square(first), 0)
        return tf.cast(first, mean.dtype), tf.cast(shared_variance, variance.dtype)
