"""Tells from their values whether gradients have been reduced, where their origin does not say."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import tensorflow as tf

from hvd._process_set import ProcessSet
from hvd.tensorflow._ops import kernels
from hvd.tensorflow._training.scratch import Scratch

_ADVICE = " These stand for the gradients that are being applied, one column for each variable."


class Comparison:
    """Costs a pass over the gradients, and an allgather of 8 bytes for each."""

    def __init__(self, process_set: ProcessSet) -> None:
        self._process_set = process_set

    def are_reduced(
        self, gradients: Sequence[Any], variables: Sequence[Any], *, beside_reduced: bool
    ) -> Any:
        """A scalar that all ranks share: whether these gradients have the same bits on all.

        Beside reduced ones, a gradient may differ if its variable does too: the program then keeps
        that variable local.
        """
        fingerprints = self._gathered(gradients)
        alike = _alike(fingerprints)
        any_reduced = tf.reduce_any(alike & tf.not_equal(fingerprints[0], 0)) | beside_reduced
        all_alike = tf.reduce_all(alike)
        with kernels.outside_name_scopes():
            verdict = tf.cond(
                any_reduced & ~all_alike,
                lambda: tf.reduce_all(alike | ~_alike(self._gathered(variables))),
                lambda: all_alike,
                name="horovod_replicas",
            )
        # Once all others have joined there is nothing to compare with, so the last verdict holds.
        is_raw = tf.where(tf.shape(fingerprints)[0] > 1, ~verdict, self._was_raw.read())
        with tf.control_dependencies([self._was_raw.write(is_raw)]):
            return ~is_raw

    @cached_property
    def _was_raw(self) -> Scratch:
        return Scratch([], tf.bool)

    def _gathered(self, tensors: Sequence[Any]) -> Any:
        """A row of fingerprints for each rank that has not joined."""
        own = tf.concat([_fingerprint(tensor) for tensor in tensors], 0)[tf.newaxis]
        with kernels.outside_name_scopes():
            arguments = "Allgather", [own], "horovod_fingerprints", self._process_set
            return kernels.collective(*arguments, joinable=True, advice=_ADVICE)[0]


def _alike(fingerprints: Any) -> Any:
    return tf.reduce_all(tf.equal(fingerprints, fingerprints[0]), axis=0)


def _fingerprint(tensor: Any) -> Any:
    """One int64, in a vector. That of None is 0."""
    if tensor is None:
        return tf.zeros([1], tf.int64)
    if isinstance(tensor, tf.IndexedSlices):
        return _fingerprint(tensor.values) + _fingerprint(tensor.indices)
    return tf.bitcast(tf.fingerprint(tf.expand_dims(tensor, 0)), tf.int64)
