"""Custom training loops against one process on the joined batch."""

import gc
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from hvd import _runtime
from tests.harness.remote import hvd, keras, oracle, tf


def train(batches, wrap, traced=False):
    """The weights after plain gradient descent. `wrap(tape, weights)` gives the tape to ask."""
    weights = [tf.Variable(value) for value in oracle.initial_weights()]

    def step(words, targets):
        with tf.GradientTape() as tape:
            loss = oracle.loss_of(weights, words, targets)
        gradients = wrap(tape, weights).gradient(loss, weights)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.assign_sub(0.1 * tf.convert_to_tensor(gradient))

    step = tf.function(step, autograph=False) if traced else step
    for batch in batches:
        step(*batch)
    return weights


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("size", [2, 3])
def test_each_option_equals_one_process(on, size, traced):
    def run():
        expected = train(map(oracle.joined, range(4)), lambda tape, _: tape)
        variants = [
            lambda _: {},
            lambda _: {"sparse_as_dense": True, "gradient_predivide_factor": 4, "groups": 2},
            lambda weights: {"groups": [[weights[3], weights[0]]]},
            lambda _: {"compression": hvd.Compression.fp16},
        ]
        for options, tolerance in zip(variants, [2e-5, 2e-5, 2e-5, 2e-3], strict=True):

            def wrap(tape, weights, options=options):
                return hvd.DistributedGradientTape(tape, **options(weights))

            weights = train(map(oracle.own, range(4)), wrap, traced)
            oracle.assert_replicated(weights, expected, tolerance)

    on("tensorflow", size, run)


@pytest.mark.parametrize("traced", [False, True])
def test_a_joined_rank_adds_zeros_and_no_rows(on, traced):
    def run():
        own = map(oracle.own, range([3, 5][hvd.rank()]))
        weights = train(own, lambda tape, _: hvd.DistributedGradientTape(tape), traced)
        hvd.broadcast_variables(weights, int(hvd.join()))

        expected = [tf.Variable(value) for value in oracle.initial_weights()]
        for step in range(5):
            batches = [oracle.data([step], [rank]) for rank in (0, 1) if rank or step < 3]
            with tf.GradientTape() as tape:
                loss = sum(oracle.loss_of(expected, *batch) for batch in batches) / 2
            for weight, gradient in zip(expected, tape.gradient(loss, expected), strict=True):
                weight.assign_sub(0.1 * tf.convert_to_tensor(gradient))
        oracle.assert_replicated(weights, expected)

    on("tensorflow", 2, run)


@pytest.mark.parametrize("spare", [(0, 0), (0, 6), (6, 6)], ids=str)
def test_buckets_wait_for_the_whole_backward_pass_only_without_a_spare_core(on, spare):
    def run():
        weights = [tf.Variable([1.0, 2.0]) for _ in range(4)]

        @tf.function(autograph=False)
        def gradients():
            with hvd.DistributedGradientTape(tf.GradientTape(), groups=2) as tape:
                loss = sum(w * w * (i + hvd.rank()) for i, w in enumerate(weights))
            return tape.gradient(loss, weights)

        own = spare[hvd.rank()]
        with mock.patch.object(_runtime.require_world("test"), "spare_cores", own):
            nodes = gradients.get_concrete_function().graph.get_operations()
        assert [g.numpy().tolist() for g in gradients()] == [[n, 2 * n] for n in (1, 3, 5, 7)]
        buckets = [node for node in nodes if node.type == "HorovodAllreduce"]
        assert len(buckets) == 2
        sources = {tensor.op for bucket in buckets for tensor in bucket.inputs}
        assert len(sources) == (4 if own else 1)
        for bucket in buckets:  # the engine's thread has only one node to hand on
            assert len({reader for result in bucket.outputs for reader in result.consumers()}) == 1

    on("tensorflow", 2, run)


def test_gradients_that_only_some_ranks_have(on):
    def run():
        heads = [tf.Variable([[1.0], [2.0]]) for _ in range(3)]

        def gradients(**options):
            with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
                loss = tf.gather(heads[1], [1]) * 4 if hvd.rank() else heads[0] * 2
            return tape.gradient(loss, heads, **options)

        first, second, unused = gradients()
        assert first.numpy().tolist() == [[1], [1]]
        assert isinstance(second, tf.IndexedSlices)
        assert tf.convert_to_tensor(second).numpy().tolist() == [[0], [2]]
        assert unused is None
        with pytest.raises(tf.errors.FailedPreconditionError, match="only some ranks have"):
            tf.function(gradients, autograph=False)()

    on("tensorflow", 2, run)


def test_names_that_differ_between_ranks(on):
    def run():
        spare = [keras.layers.Dense(1) for _ in range(hvd.rank() + 1)]
        layer = spare[-1]
        layer.build((None, 1))

        @tf.function(autograph=False)
        def gradient():
            with tf.name_scope(layer.name), tf.GradientTape() as tape:
                loss = layer(tf.fill([1, 1], 2.0 * hvd.rank()))
                return hvd.DistributedGradientTape(tape).gradient(loss, layer.trainable_weights)

        return [tensor.numpy().item() for tensor in gradient()]

    assert on("tensorflow", 2, run) == [[1, 1]] * 2


def test_it_is_still_a_tape(on):
    def run():
        a, b = tf.Variable(1.0), tf.Variable(2.0)
        with tf.GradientTape(persistent=True) as plain:
            loss = a * b * (hvd.rank() + 1)
        tape = hvd.DistributedGradientTape(hvd.DistributedGradientTape(plain), op=hvd.Sum)
        assert isinstance(tape, tf.GradientTape)
        assert tape.gradient(loss, (a, b)) == [6, 3]
        assert tape.gradient(loss, {"b": b}, tf.constant(2.0)) == {"b": 6}
        assert tape.jacobian(loss, b, experimental_use_pfor=False) == hvd.rank() + 1

    on("tensorflow", 2, run)


def test_local_sources_and_process_sets(on):
    def run():
        rank, ends = hvd.rank(), hvd.add_process_set([0, 2])
        layer, shared = keras.layers.Dense(1, use_bias=False), tf.Variable(1.0)
        with tf.GradientTape(persistent=True) as tape:
            loss = layer(tf.fill([1, 1], 3.0 * rank)) + shared * rank**2
        sources = [layer.trainable_weights[0], shared]

        def values(distributed):
            return [gradient.numpy().item() for gradient in distributed.gradient(loss, sources)]

        partial = hvd.PartialDistributedGradientTape(tape, local_layers=layer, op=hvd.Sum)
        assert values(partial) == [rank, 5]
        local, reduced = partial.get_local_and_global_gradients(loss, sources)
        assert local[0][0] is sources[0] and reduced == [(shared, 5)]
        unscaled = hvd.DistributedGradientTape(tape, op=hvd.Sum, scale_local_gradients=False)
        unscaled.register_local_source(shared)
        assert values(unscaled) == [9, rank**2]
        assert values(hvd.DistributedGradientTape(tape, process_set=ends)) == [3, 1 + (rank != 1)]

    on("tensorflow", 3, run)


@pytest.mark.parametrize("setup", ["keras3", "keras2"])
def test_sync_batch_normalization(on, setup):
    def run():
        rng = np.random.default_rng(0)
        inputs = rng.normal(100, 1, (3, 4, 2, 5)).astype("float32")
        targets = rng.normal(size=inputs.shape).astype("float32")

        def train_step(layer, wrap, x, y):
            with tf.GradientTape() as tape:
                tape.watch(x)
                outputs = layer(x, training=True)
                loss = tf.reduce_mean(tf.square(outputs - y))
            return outputs, wrap(tape).gradient(loss, layer.trainable_weights), x

        plain, synced = keras.layers.BatchNormalization(), hvd.SyncBatchNormalization()
        whole = [tf.constant(part.reshape(12, 2, 5)) for part in (inputs, targets)]
        outputs, gradients, _ = train_step(plain, lambda tape: tape, *whole)
        own = [tf.constant(part[hvd.rank()]) for part in (inputs, targets)]
        step = tf.function(train_step, autograph=False)
        own_outputs, own_gradients, _ = step(synced, hvd.DistributedGradientTape, *own)
        oracle.assert_close([hvd.allgather(own_outputs)], [outputs], 1e-4)
        oracle.assert_replicated(own_gradients, gradients, 1e-4)
        oracle.assert_replicated(synced.get_weights(), plain.get_weights(), 1e-3)
        assert type(synced).from_config(synced.get_config()).name == "sync_batch_normalization"

    on(setup, 3, run)


def test_memory_is_flat_over_eager_steps(on):
    def run():
        weight = tf.Variable(tf.ones([4, 1024]))

        def usage_after(steps):
            for _ in range(steps):
                with tf.GradientTape() as tape:
                    loss = tf.nn.l2_loss(weight)
                hvd.allgather(hvd.DistributedGradientTape(tape).gradient(loss, weight))
            gc.collect()
            objects = len(gc.get_objects())  # first, since its list takes megabytes
            private = re.search(r"RssAnon:\s*(\d+) kB", Path("/proc/self/status").read_text())
            return int(private[1]) << 10, objects

        usage_after(200)
        before = usage_after(0)
        return np.subtract(usage_after(2000), before).tolist()

    for grown_bytes, grown_objects in on("tensorflow", 2, run):
        assert grown_bytes < 1 << 20  # one tensor left behind in each step would be 32 MiB
        assert grown_objects < 100
