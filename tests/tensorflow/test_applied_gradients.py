"""A wrapped optimizer reduces what it is handed exactly once, wherever that comes from."""

import numpy as np
import pytest

from tests.harness.remote import hvd, keras, oracle, tf

ROWS = np.random.default_rng(0).normal(size=(4, 3, 2, 3)).astype("float32")  # by step and rank


@pytest.fixture(params=["keras3", "keras2"])
def setup(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["eager", "traced"])
def traced(request):
    return request.param


def gradient(x, weight, wrap=lambda tape: tape):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.square(tf.linalg.matvec(x, weight)))
    return wrap(tape).gradient(loss, weight)


def descend(batches, rate):
    """NumPy's weights after a step on each batch."""
    weight = np.ones(3)
    for batch in batches:
        x = np.reshape(batch, (-1, 3))
        weight -= rate * 2 * x.T @ x @ weight
    return [weight]


def train(optimizer, source, traced, steps=4):
    weight = tf.Variable(tf.ones(3))

    def step(x):
        optimizer.apply_gradients([(source(x, weight), weight)])

    step = tf.function(step, autograph=False) if traced else step
    for x in ROWS[:steps, hvd.rank()]:
        step(x)
    return [weight]


def summing(**options):
    return hvd.DistributedOptimizer(keras.optimizers.SGD(0.01), op=hvd.Sum, **options)


def summing_tape(tape):
    return hvd.DistributedGradientTape(tape, op=hvd.Sum)


def clipped(x, weight):
    return tf.clip_by_global_norm([gradient(x, weight, summing_tape)], 1e9)[0][0]


def gathered(x, weight):
    return tf.reduce_sum(hvd.allgather([gradient(x, weight)]), axis=0)


def measured(x, weight):
    norm = tf.norm(gradient(x, weight, summing_tape))
    return gradient(x, weight) * (norm / norm)


def test_each_source(on, setup, traced):
    def run():
        other_function = tf.function(clipped, autograph=False)
        for source in (gradient, clipped, gathered, measured, other_function):
            oracle.assert_replicated(train(summing(), source, traced), descend(ROWS, 0.01))

    on(setup, 3, run)


def test_a_function_that_only_applies(on, setup):
    def run():
        for source in (gradient, clipped, gathered):
            weight, optimizer = tf.Variable(tf.ones(3)), summing()
            apply = tf.function(optimizer.apply_gradients, autograph=False)
            for x in ROWS[:, hvd.rank()]:
                apply([(source(x, weight), weight)])
            oracle.assert_replicated([weight], descend(ROWS, 0.01))

    on(setup, 3, run)


def test_a_source_that_changes_from_one_trace_to_the_next(on, setup):
    def run():
        weight, optimizer = tf.Variable(tf.ones(3)), summing()

        @tf.function(autograph=False)
        def step(x, source):
            optimizer.apply_gradients([(source(x, weight), weight)])

        for x, source in zip(ROWS, (clipped, gradient, measured, gathered), strict=True):
            step(x[hvd.rank()], source)
        oracle.assert_replicated([weight], descend(ROWS, 0.01))

    on(setup, 3, run)


def test_a_tape_that_covers_only_some_variables(on, setup, traced):
    def run():
        weights, optimizer = [tf.Variable(tf.ones(3)) for _ in range(2)], summing()
        apply = optimizer.apply_gradients
        apply = tf.function(apply, autograph=False) if traced else apply
        for x in ROWS[:, hvd.rank()]:
            apply([(clipped(x, weights[0]), weights[0]), (gradient(x, weights[1]), weights[1])])
        # Keras 2 leaves the other one local, as in Horovod.
        rest = ROWS[:, hvd.rank()] if setup == "keras2" else ROWS
        oracle.assert_close(weights, descend(ROWS, 0.01) + descend(rest, 0.01))

    on(setup, 3, run)


def test_local_variables_that_horovod_is_not_told_of(on, traced):
    def run():
        def together(optimizer, pairs):
            optimizer.apply_gradients(pairs)

        def in_two_calls(optimizer, pairs):
            optimizer.apply_gradients(pairs[:1])
            optimizer.apply_gradients(pairs[1:])

        rank = hvd.rank()
        cases = [
            (hvd.allreduce, together, 0.0),
            (lambda g: tf.reduce_mean(hvd.allgather([g]), axis=0), together, 10.0),
            (hvd.allreduce, in_two_calls, 10.0),
        ]
        for reduce, apply, gap in cases:
            shared, kernel, bias = (tf.Variable([start]) for start in (0.0, gap * rank, 0.0))
            optimizer = hvd.DistributedOptimizer(keras.optimizers.legacy.SGD(1.0))

            def step(reduce, apply, optimizer, variables):
                own = tf.constant([1.0 + rank])
                apply(optimizer, list(zip([reduce(own), own, own], variables, strict=True)))

            call = tf.function(step, autograph=False) if traced else step
            call(reduce, apply, optimizer, [shared, kernel, bias])
            expected = [[-1.5], [gap * rank - 1 - rank], [-1.0 - rank]]
            oracle.assert_close([shared, kernel, bias], np.array(expected))

    on("keras2", 2, run)


def test_one_rank_makes_its_slots_with_zeros(on):
    def run():
        for passes in (1, 2):
            weight, adam = tf.Variable(tf.ones(3)), keras.optimizers.Adam()
            optimizer = hvd.DistributedOptimizer(adam, backward_passes_per_step=passes)
            if hvd.rank() == 0:
                optimizer.apply_gradients([(tf.zeros(3), weight)])
            assert hvd.allgather_object(len(optimizer.variables)) == [3, 1]
        # A tape's zeros are a gradient like any other.
        weights = train(summing(), lambda x, w: gradient(x * hvd.rank(), w), traced=False)
        oracle.assert_replicated(weights, descend(ROWS[:, 1], 0.01))

    on("keras2", 2, run)


def test_legacy_and_v1_optimizers(on, traced):
    def run():
        for kind in (keras.optimizers.legacy.SGD, tf.compat.v1.train.GradientDescentOptimizer):
            for source in (gradient, gathered):
                weights = train(hvd.DistributedOptimizer(kind(0.01), op=hvd.Sum), source, traced)
                oracle.assert_replicated(weights, descend(ROWS, 0.01))

    on("keras2", 3, run)


def test_raw_gradients_accumulate(on, setup, traced):
    def run():
        for source in (gradient, measured):
            weights = train(summing(backward_passes_per_step=2), source, traced)
            oracle.assert_replicated(weights, descend([ROWS[:2], ROWS[2:]], 0.01))
        # Keras 2 applies reduced gradients at once, as in Horovod.
        batches = ROWS if setup == "keras2" else [ROWS[:2], ROWS[2:]]
        weights = train(summing(backward_passes_per_step=2), gathered, traced)
        oracle.assert_replicated(weights, descend(batches, 0.01))

    on(setup, 3, run)


def test_keras_3_sums_raw_gradients_that_happen_to_be_alike(on, traced):
    def run():
        def constant(x, weight):
            hvd.allreduce(tf.reduce_sum(x))
            return tf.ones(3)

        oracle.assert_replicated(train(summing(), constant, traced), [np.full(3, 0.92)])

    on("keras3", 2, run)


def test_the_last_rank_to_join_goes_on_as_before(on, setup, traced):
    def run():
        for source in (gradient, lambda *args: hvd.allreduce(gradient(*args)) * 1):
            optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.02))
            weights = train(optimizer, source, traced, steps=2 + 2 * hvd.rank())
            hvd.broadcast_variables(weights, int(hvd.join()))
            oracle.assert_replicated(weights, descend([*ROWS[:2, :2], *ROWS[2:, 1]], 0.01))

    on(setup, 2, run)


def test_a_variable_that_the_program_keeps_local(on, setup, traced):
    def run():
        rank, optimizer = hvd.rank(), hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
        shared, local = tf.Variable([0.0]), tf.Variable([10.0 * rank] * (rank + 1))

        def step():
            average = hvd.allreduce([2.0 * rank])
            optimizer.apply_gradients([(average, shared), (tf.ones_like(local) + rank, local)])

        (tf.function(step, autograph=False) if traced else step)()
        return shared.numpy().tolist(), local.numpy().tolist()

    assert on(setup, 2, run) == [([-1], [-1]), ([-1], [8, 8])]


def test_a_loss_scale_judges_reduced_gradients(on, setup, traced):
    def run():
        def scaled(optimizer):
            return keras.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=2)

        for has_tape in (False, True):
            weights = [tf.Variable([1.0]), tf.Variable([1.0])]
            optimizer = scaled(keras.optimizers.SGD(0.01) if has_tape else summing())

            def step(weights=weights, optimizer=optimizer, has_tape=has_tape):
                with tf.GradientTape() as tape:
                    loss = weights[0] + weights[1] * (np.inf if hvd.rank() else 1)
                if has_tape:
                    tape = summing_tape(tape)
                    tape.register_local_source(weights[1])
                optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

            (tf.function(step, autograph=False) if traced else step)()
            oracle.assert_replicated(weights, np.ones((2, 1)))

    on(setup, 2, run)


def test_the_usual_steps_have_one_collective(on, setup):
    def run():
        def collectives(step):
            graph = tf.function(step, autograph=False).get_concrete_function().graph.as_graph_def()
            nodes = [*graph.node, *(n for f in graph.library.function for n in f.node_def)]
            return [node.op for node in nodes if node.op.startswith("HorovodAll")]

        weight, optimizer = tf.Variable(tf.ones(3)), summing()
        x = tf.constant(ROWS[0, 0])
        found = [collectives(lambda: optimizer.apply_gradients([(clipped(x, weight), weight)]))]
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        for wrap in (lambda inner: inner, keras.mixed_precision.LossScaleOptimizer):
            model.compile(wrap(hvd.DistributedOptimizer(keras.optimizers.SGD())), "mse")
            model.train_on_batch(x, x[:, :1])
            found.append(collectives(lambda: model.train_step((x, x[:, :1]))))
        return found

    assert on(setup, 2, run) == [[["HorovodAllreduce"]] * 3] * 2
