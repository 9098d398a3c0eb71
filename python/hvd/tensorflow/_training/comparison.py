"""Tells from their values whether gradients have been reduced, where their origin does not say."""

import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import tensorflow as tf

from hvd._process_set import ProcessSet
from hvd.tensorflow._ops import kernels
from hvd.tensorflow._training.scratch import Scratch

_ADVICE = " These stand for the gradients that are being applied, one column for each variable."
# Below this many elements, starting TensorFlow's eager ops takes longer than a slower hash.
_SMALL = 1 << 15


class Comparison:
    """Costs a pass over the gradients, and an allgather of 8 bytes for each."""

    def __init__(self, process_set: ProcessSet) -> None:
        self._process_set = process_set

    def are_reduced(
        self, gradients: Sequence[Any], variables: Sequence[Any], *, beside_reduced: bool
    ) -> Any:
        """A scalar that all ranks share: whether these gradients have the same bits on all.

        Beside reduced ones, gradients may differ if one of their variables does too: the program
        then keeps those local.
        """
        fingerprints = self._gathered(gradients)
        alike = _alike(fingerprints)
        any_reduced = tf.reduce_any(alike & tf.not_equal(fingerprints[0], 0)) | beside_reduced
        all_alike = tf.reduce_all(alike)
        with kernels.outside_name_scopes():
            verdict = tf.cond(
                any_reduced & ~all_alike,
                lambda: tf.reduce_any(~alike & ~_alike(self._gathered(variables))),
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
        own = tf.convert_to_tensor([list(map(_fingerprint, tensors))], tf.int64)
        with kernels.outside_name_scopes():
            arguments = "Allgather", [own], "horovod_fingerprints", self._process_set
            return kernels.collective(*arguments, joinable=True, advice=_ADVICE)[0]


def _alike(fingerprints: Any) -> Any:
    return tf.reduce_all(tf.equal(fingerprints, fingerprints[0]), axis=0)


def _fingerprint(tensor: Any) -> Any:
    """An int or an int64 scalar. That of None is 0."""
    if tensor is None:
        return 0
    if isinstance(tensor, tf.IndexedSlices):
        return _fingerprint(tensor.values) ^ _fingerprint(tensor.indices)
    tensor = tf.convert_to_tensor(tensor)
    if not tf.executing_eagerly():
        return _farmhash(tensor)
    is_small = tensor.shape.num_elements() < _SMALL
    return 1 + zlib.crc32(tensor.numpy().tobytes()) if is_small else int(_farmhash(tensor))


def _farmhash(tensor: Any) -> Any:
    return tf.bitcast(tf.reshape(tf.fingerprint(tf.expand_dims(tensor, 0)), [8]), tf.int64)
