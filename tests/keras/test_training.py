"""Keras 3 on both backends, and Keras 2, against one process on the joined batch."""

import gc
import importlib
import sys
from unittest import mock

import numpy as np
import pytest

import hvd as thin
from tests.harness.remote import hvd, hvd_keras, keras, oracle, tf


def compiled(optimizer, seed=0, **options):
    model = oracle.build_model(seed)
    model.compile(optimizer, "mse", **options)
    return model


def alone(optimizer, steps, steps_per_batch=1):
    """The weights of one process that has trained on all ranks' data."""
    model = compiled(optimizer)
    oracle.fit(model, oracle.joined, steps, steps_per_batch)
    return model.get_weights()


def loss_scaled(optimizer):
    return keras.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=4)


@pytest.mark.parametrize("size", [2, 3])
def test_fit(on, setup, size):
    def run():
        def adam():
            return keras.optimizers.Adam(0.05, global_clipnorm=0.5 if size == 2 else None)

        for _ in range(hvd_keras.rank()):
            keras.layers.Dense(1)  # which shifts the names of the model's layers
        optimizer = hvd_keras.DistributedOptimizer(adam())
        model = compiled(optimizer, hvd_keras.rank(), steps_per_execution=size - 1)
        with oracle.no_warning_of_ranks_apart():
            callbacks = [hvd_keras.callbacks.BroadcastGlobalVariablesCallback(0)]
            oracle.fit(model, oracle.own, range(4), callbacks=callbacks)
        oracle.assert_replicated(model.get_weights(), alone(adam(), range(4)))
        assert isinstance(optimizer, keras.optimizers.Adam) and type(optimizer).__name__ == "Adam"
        assert len(optimizer.variables()) == len(optimizer.variables) > 10

    on(setup, size, run)


def test_accumulation_carries_over_the_end_of_an_epoch(on, setup):
    def run():
        optimizer = hvd_keras.DistributedOptimizer(
            keras.optimizers.SGD(0.1, momentum=0.9),
            sparse_as_dense=True,
            backward_passes_per_step=2,
            average_aggregated_gradients=True,
        )
        model = compiled(optimizer)
        oracle.fit(model, oracle.own, range(3))
        oracle.fit(model, oracle.own, range(3, 7))
        expected = alone(keras.optimizers.SGD(0.1, momentum=0.9), range(6), steps_per_batch=2)
        oracle.assert_replicated(model.get_weights(), expected)
        assert optimizer.iterations.numpy() == 7

    on(setup, 3, run)


@pytest.mark.parametrize("scaler", ["outside", "inside"])
def test_all_ranks_skip_a_step_in_which_one_overflows(on, setup, scaler):
    def run():
        sgd, wrap = keras.optimizers.SGD(0.1), hvd_keras.DistributedOptimizer
        model = compiled(loss_scaled(wrap(sgd)) if scaler == "outside" else wrap(loss_scaled(sgd)))

        def overflowing(*steps):
            words, targets = oracle.own(*steps)
            if hvd_keras.rank() == 1 and len(steps) > 1:
                targets[oracle.BATCH] = np.inf
            return words, targets

        oracle.fit(model, overflowing, range(3))
        oracle.assert_replicated(model.get_weights(), alone(keras.optimizers.SGD(0.1), [0, 2]))
        scale = getattr(model.optimizer, "dynamic_scale", None)
        assert (model.optimizer.loss_scale if scale is None else scale).numpy() == 2

    on(setup, 2, run)


def test_local_layers_stay_apart(on, setup):
    def run():
        rank = hvd_keras.rank()
        model, lone = oracle.build_model(), compiled(keras.optimizers.SGD(0.05))
        sgd = keras.optimizers.SGD(0.1)
        model.compile(
            hvd_keras.PartialDistributedOptimizer(sgd, local_layers=model.layers[0]), "mse"
        )
        callback = hvd_keras.callbacks.BroadcastGlobalVariablesCallback(0, "", model.weights[0])
        oracle.fit(model, oracle.own, [0], callbacks=[callback])
        oracle.fit(lone, lambda *steps: oracle.data(steps, [rank]), [0])
        oracle.assert_close(model.get_weights()[:1], lone.get_weights()[:1])
        oracle.assert_replicated(model.get_weights()[1:], alone(sgd, [0])[1:])

    on(setup, 2, run)


@pytest.mark.parametrize("scaler", ["outside", "inside"])
def test_all_ranks_skip_a_step_in_which_a_local_gradient_overflows(on, setup, scaler):
    def run():
        shared, local = (keras.layers.Dense(1, None, False, "ones") for _ in range(2))
        inputs = keras.Input((2,))
        model = keras.Model(inputs, shared(inputs[:, :1]) + local(inputs[:, 1:]))

        def wrap(optimizer):
            return hvd_keras.PartialDistributedOptimizer(optimizer, local_layers=local)

        sgd = keras.optimizers.SGD(0.1)
        outer = loss_scaled(wrap(sgd)) if scaler == "outside" else wrap(loss_scaled(sgd))
        model.compile(outer, "mae")
        x = np.array([[1, 3e38 * hvd_keras.rank()], [1 + hvd_keras.rank(), 0]], "float32")
        model.fit(x, np.zeros(2), batch_size=1, shuffle=False, verbose=0)
        oracle.assert_replicated([shared.kernel, local.kernel], np.reshape([0.85, 1], (2, 1, 1)))
        scale = getattr(model.optimizer, "dynamic_scale", None)
        assert (model.optimizer.loss_scale if scale is None else scale).numpy() == 2

    on(setup, 2, run)


def test_a_global_norm_over_local_and_shared_gradients_is_refused(on, setup):
    def run():
        model, sgd = oracle.build_model(), keras.optimizers.SGD(0.1, global_clipnorm=1.0)
        model.compile(
            hvd_keras.PartialDistributedOptimizer(sgd, local_layers=model.layers[0]), "mse"
        )
        with pytest.raises(ValueError, match="Use clipnorm"):
            oracle.fit(model, oracle.own, [0])

    on(setup, 2, run)


def test_unequal_numbers_of_batches_end_with_a_join(on, setup):
    def run():
        model = compiled(hvd_keras.DistributedOptimizer(keras.optimizers.SGD(0.1)))
        callbacks = [hvd_keras.callbacks.BroadcastGlobalVariablesCallback(0)]
        oracle.fit(model, oracle.own, range(2 + hvd_keras.rank()), callbacks=callbacks)
        thin.broadcast_global_variables(thin.join(), model)

        expected = compiled(keras.optimizers.SGD(0.1))
        oracle.fit(expected, oracle.joined, range(2))
        expected.optimizer.learning_rate = 0.05  # the average is still over both ranks
        expected.train_on_batch(*oracle.data([2], [1]))
        oracle.assert_replicated(model.get_weights(), expected.get_weights())

    on(setup, 2, run)


def custom_loop(optimizer, wrap_tape, traced):
    model = oracle.build_model()
    weights = model.trainable_weights

    def step(words, targets):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(words) - targets))
        gradients, _ = tf.clip_by_global_norm(wrap_tape(tape).gradient(loss, weights), 1e9)
        optimizer.apply_gradients(zip(gradients, weights, strict=True))

    step = tf.function(step, autograph=False) if traced else step
    for number in range(3):
        step(*oracle.own(number))
    return model.get_weights()


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("setup", ["keras3", "keras2"])
def test_custom_loops_reduce_once(on, setup, traced):
    def run():
        def summing():
            return hvd.DistributedOptimizer(keras.optimizers.SGD(0.1 / 3), op=hvd.Sum)

        def distributed(tape):
            return hvd.DistributedGradientTape(tape, op=hvd.Sum)

        expected = alone(keras.optimizers.SGD(0.1), range(3))
        for wrap_tape in (distributed, lambda tape: tape):
            oracle.assert_replicated(custom_loop(summing(), wrap_tape, traced), expected)

    on(setup, 3, run)


def test_tensorflow_keeps_the_one_node_that_follows_a_bucket(on):
    def run():
        from tensorflow.python.eager import context

        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse")
        with context.collect_graphs(optimized=True) as graphs:
            model.train_on_batch(np.ones((2, 3), "float32"), np.ones((2, 1), "float32"))
        nodes = [node for graph in graphs for node in graph.node]
        (bucket,) = [node.name for node in nodes if node.op == "HorovodAllreduce"]
        return [node.op for node in nodes if {bucket, f"{bucket}:1"} & set(node.input)]

    assert on("tensorflow", 2, run) == [["IdentityN"]] * 2


def test_a_tape_covers_only_the_next_apply(on):
    def run():
        weight = keras.Variable(0.0)
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)
        with hvd.DistributedGradientTape(tf.GradientTape(), op=hvd.Sum) as tape:
            loss = weight * (hvd.rank() + 1)
        optimizer.apply([tape.gradient(loss, weight) * 1], [weight])
        optimizer.apply([tf.constant(10.0 * hvd.rank())], [weight])
        return weight.numpy()

    assert on("keras3", 2, run) == [-13, -13]


def test_a_custom_loop_on_torch(on):
    def run():
        model = oracle.build_model()
        optimizer = hvd_keras.DistributedOptimizer(keras.optimizers.AdamW(0.05), groups=2)
        for step in range(3):
            words, targets = oracle.own(step)
            model.zero_grad()
            keras.ops.mean(keras.ops.square(keras.ops.subtract(model(words), targets))).backward()
            optimizer.apply(
                [w.value.grad for w in model.trainable_weights], model.trainable_weights
            )
        oracle.assert_replicated(model.get_weights(), alone(keras.optimizers.AdamW(0.05), range(3)))

    on("keras3-torch", 3, run)


def test_a_legacy_optimizer_and_what_clients_use_of_keras_2(on):
    def run():
        front_end = importlib.import_module("horovod.tensorflow.keras")
        legacy = keras.optimizers.legacy.Adam
        optimizer = front_end.DistributedOptimizer(legacy(0.05), None, "", "", hvd.Compression.none)
        model = compiled(optimizer, hvd.rank())
        callbacks = [front_end.callbacks.BroadcastGlobalVariablesCallback(0)]
        oracle.fit(model, oracle.own, range(3), callbacks=callbacks)
        oracle.assert_replicated(model.get_weights(), alone(legacy(0.05), range(3)))

        weight = tf.Variable(1.0)
        optimizer = front_end.DistributedOptimizer(legacy(), backward_passes_per_step=2)
        assert type(optimizer).__module__ == "horovod._keras"
        optimizer._compute_gradients(lambda: weight * hvd.rank(), [weight])
        assert optimizer._agg_helper.counter.numpy() == 1
        assert optimizer._allreduce([tf.constant(1.0)], [weight]) == [1.5]

    on("keras2", 2, run)


def test_jit_compile_auto_leaves_xla_to_models_without_collectives(on):
    def run():
        class OwnStep(keras.Model):
            def train_step(self, data):
                return {}

        def choice(model, optimizer):
            model.compile(optimizer, "mse")
            return model.jit_compile

        sgd = keras.optimizers.SGD
        distributed = hvd.DistributedOptimizer(sgd())
        with pytest.MonkeyPatch.context() as patch:
            gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
            patch.setattr(tf.config, "list_physical_devices", lambda *_: [gpu])
            optimizers = sgd(), distributed, loss_scaled(distributed)
            return [
                *(choice(oracle.build_model(), o) for o in optimizers),
                choice(OwnStep(), sgd()),
            ]

    assert on("keras3", 2, run) == [[True, False, False, False]] * 2


def test_jit_compile_auto_stays_on_for_a_lone_rank(on):
    def run():
        with pytest.MonkeyPatch.context() as patch:
            gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
            patch.setattr(tf.config, "list_physical_devices", lambda *_: [gpu])
            return compiled(hvd.DistributedOptimizer(keras.optimizers.SGD())).jit_compile

    assert on("keras3", 1, run) == [True]


def test_the_thin_api(on, setup):
    def run():
        gc.collect()  # the optimizers of earlier tests
        model = compiled(thin.DistributedOptimizer(keras.optimizers.Adam(0.05)), thin.rank())
        with pytest.raises(ValueError, match="only after its first step"):
            thin.broadcast_global_variables(0)
        oracle.fit(model, oracle.own, [0])
        roots = thin.broadcast_object(model.get_weights())
        model.optimizer.learning_rate.assign(0.5 + thin.rank())
        thin.broadcast_global_variables(0)
        oracle.assert_replicated(model.get_weights(), roots, 0)
        assert model.optimizer.learning_rate.numpy() == 0.5

    on(setup, 2, run)


def test_collectives_on_plain_values(on, setup):
    def run():
        rank = hvd_keras.rank()
        results = [
            hvd_keras.allreduce(rank * 1.0),
            hvd_keras.allreduce(np.array([rank, 2]), op=hvd_keras.Sum),
            hvd_keras.allgather([rank]),
            hvd_keras.broadcast(rank, 1),
            hvd_keras.reducescatter([2.0 * rank, 4.0]),
        ]
        return [result.numpy().tolist() for result in results]

    assert on(setup, 2, run) == [[0.5, [1, 4], [0, 1], 1, [share]] for share in (1, 4)]


def test_nccl_carries_the_tensors_of_torch_alone(on, setup):
    def run():
        ask = hvd_keras.nccl_built
        with (
            mock.patch.dict(sys.modules),
            mock.patch("hvd._runtime.build.current_world") as world,
            mock.patch("hvd._runtime.build.gpu.is_present"),
            mock.patch("hvd._runtime.build.nccl.places") as places,
        ):
            if setup != "keras3-torch":
                sys.modules.pop("hvd.torch", None)  # which another test may have brought
            world().settings.gpu, world().gpu_problem = "nccl", None
            places().version.return_value = 22809
            return ask()

    assert list(on(setup, 1, run)) == [22809 * (setup == "keras3-torch")]
