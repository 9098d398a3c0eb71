"""Derivatives beyond the plain first, and SyncBatchNormalization, against one process."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.harness.remote import hvd, hvd_keras, keras, oracle, tf


def derivatives(function, x):
    """The value, the gradient of a loss on it, and the gradient of a penalty on that."""
    x = tf.constant(x)
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = function(x)
            loss = tf.reduce_sum(y**3)
        slope = inner.gradient(loss, x)
        penalty = tf.reduce_sum(tf.square(slope))
    return y, slope, outer.gradient(penalty, x)


def test_extremes(on, mode):
    def run():
        rows = np.array([[1, 5, 2], [3, 4, 2]], "float32")

        def own(op, factor):
            return derivatives(
                lambda x: hvd.allreduce(x, op=op, prescale_factor=factor), rows[hvd.rank()]
            )

        def alone(reduce, factor):
            return derivatives(lambda x: tf.stack([reduce(x * factor, axis=0)] * 2), rows)

        for op, reduce, factor in [(hvd.Max, tf.reduce_max, 1), (hvd.Min, tf.reduce_min, -2)]:
            found = oracle.evaluate(mode, lambda op=op, factor=factor: own(op, factor))
            assert_allclose(found, np.array(alone(reduce, factor))[:, hvd.rank()])
        for op in (hvd.Product, hvd.Adasum):
            with pytest.raises(NotImplementedError, match="has no gradient"):
                oracle.evaluate(mode, lambda op=op: own(op, 1))

    on("tensorflow", 2, run)


def test_forward_mode_moves_tangents_as_it_does_values(on):
    def run():
        x, tangent = tf.ones(2), tf.constant([1.0, 2.0]) + 10 * hvd.rank()
        calls = hvd.allreduce, hvd.allgather, hvd.alltoall, hvd.reducescatter
        summed = lambda x: hvd.reducescatter(x, op=hvd.Sum)  # noqa: E731
        for call in (*calls, summed, lambda x: hvd.broadcast(x, 1)):
            with tf.autodiff.ForwardAccumulator(x, tangent) as accumulator:
                y = call(x)
            assert_allclose(accumulator.jvp(y), call(tangent))

    on("tensorflow", 2, run)


def normalized(x):
    centred = x - tf.reduce_mean(x, axis=0)
    return centred * tf.math.rsqrt(tf.reduce_mean(tf.square(centred), axis=0) + 1e-3)


@pytest.mark.parametrize("setup", ["keras3", "keras2"])
def test_batch_normalization_of_unequal_batches(on, setup):
    def run():
        x = np.random.default_rng(0).normal(3, 2, (8, 2)).astype("float32")
        expected = derivatives(normalized, x)

        def check(cut, mode):
            own = slice(cut, None) if hvd.rank() else slice(cut)
            layer = hvd.SyncBatchNormalization(momentum=0.0)
            layer.build((None, 2))
            found = oracle.evaluate(
                mode, lambda: derivatives(lambda rows: layer(rows, training=True), x[own])
            )
            oracle.assert_close(found, [each[own] for each in expected], 1e-3)
            oracle.assert_replicated(layer.get_weights()[2:], [x.mean(0), x.var(0)])

        check(6, "eager")
        check(8, "eager")
        check(8, "function")

    on(setup, 2, run)


@pytest.mark.parametrize("setup", ["keras3", "keras2"])
def test_batch_normalization_with_a_mask_and_during_a_join(on, setup):
    def run():
        x = np.random.default_rng(0).normal(3, 2, (2, 3, 4, 2)).astype("float32")
        mask, rank = x[..., 0] > 2.5, hvd.rank()
        layer = hvd.SyncBatchNormalization(momentum=0.0)
        layer(tf.constant(x[rank]), training=True, mask=tf.constant(mask[rank]))
        oracle.assert_replicated(layer.get_weights()[2:], [x[mask].mean(0), x[mask].var(0)])
        if rank:
            layer, rows = hvd.SyncBatchNormalization(), x[1, 0]
            found = derivatives(lambda x: layer(x, training=True), rows)
            oracle.assert_close(found, derivatives(normalized, rows), 1e-3)
        hvd.join()

    on(setup, 2, run)


@pytest.mark.parametrize("setup", ["keras3", "keras2"])
def test_a_saved_batch_normalization_needs_no_custom_objects(on, setup, tmp_path):
    def run():
        model = keras.Sequential([keras.Input((2,)), hvd.SyncBatchNormalization(momentum=0.5)])
        for suffix in ("keras", "h5"):
            model.save(path := str(tmp_path / f"model.{suffix}"))
            layer = hvd_keras.load_model(path).layers[0]
            assert type(layer) is hvd.SyncBatchNormalization and layer.momentum == 0.5

    on(setup, 1, run)
