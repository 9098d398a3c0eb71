"""What the broadcast callback and the elastic states carry besides plain weights."""

import pickle

import numpy as np
import pytest

import hvd as thin
from tests.harness.remote import hvd as hvd_tensorflow
from tests.harness.remote import hvd_keras as hvd
from tests.harness.remote import keras, oracle

IDS = np.arange(10, 16).reshape(-1, 1)


def adapted_model(seed):
    """Each seed gives other vocabularies, statistics and boundaries."""
    keras.utils.set_random_seed(seed)
    layers = keras.layers
    seen = np.repeat(IDS, np.roll(np.arange(1, 7), seed), axis=0)
    parts = [
        layers.IntegerLookup(),
        layers.IntegerLookup(output_mode="tf_idf"),
        layers.Normalization(),
        layers.Discretization(num_bins=3, output_mode="one_hot"),
    ]
    for part in parts:
        if hasattr(part, "compile"):
            part.compile(run_eagerly=True)
        part.adapt(seen.astype("float32") if part in parts[2:] else seen)
    ids, numbers = keras.Input((1,), dtype="int64"), keras.Input((1,))
    features = [layers.Embedding(7, 2)(parts[0](ids)), parts[1](ids)]
    features += [part(numbers) for part in parts[2:]]
    joined = layers.Concatenate()([layers.Flatten()(feature) for feature in features])
    return keras.Model([ids, numbers], layers.Dense(1)(joined))


def predictions(model):
    return [np.asarray(model.predict_on_batch([IDS, IDS.astype("float32")]))]


def as_next_job(state, earlier):
    earlier._save_and_watch()
    state._import(pickle.loads(pickle.dumps(earlier._export())))
    state.restore()


@pytest.mark.parametrize("setup", ["keras3", "keras2"])
def test_adapted_layers_become_the_roots(on, setup):
    def run():
        def fit(model, optimizer, callbacks=()):
            model.compile(optimizer, "mse", run_eagerly=not callbacks)
            predictions(model)  # which traces the old tables
            model.fit([IDS, IDS * 1.0], IDS / 10, epochs=2, verbose=0, callbacks=list(callbacks))
            return predictions(model)

        root = adapted_model(0)
        expected = fit(root, keras.optimizers.SGD(0.1))
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1))
        callback = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
        oracle.assert_replicated(fit(adapted_model(hvd.rank()), optimizer, [callback]), expected)

        model = adapted_model(2)
        model.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
        state = hvd.elastic.KerasState(model)
        if hvd.rank() == 0:
            as_next_job(state, hvd.elastic.KerasState(root))
        state.sync()
        oracle.assert_replicated(predictions(model), expected)

    on(setup, 2, run)


@pytest.mark.parametrize("setup", ["keras3", "keras2"])
def test_vocabularies_of_text(on, setup):
    def run():
        def own_layer():
            layer = keras.layers.TextVectorization()
            layer.adapt([["né né sol", "sol sol né mar"][hvd.rank()]])
            return layer

        layer = own_layer()
        thin.broadcast_global_variables(1, layer)
        assert layer.get_vocabulary()[2:] == ["sol", "né", "mar"]
        if setup == "keras2":
            layer = own_layer()
            hvd_tensorflow.elastic.TensorFlowState(layer.variables).sync()
            assert layer(["sol né mar"]).numpy().tolist() == [[3, 2, 1]]

    on(setup, 2, run)


def test_the_buffers_of_a_torch_module(on):
    def run():
        import torch

        norm = torch.nn.BatchNorm1d(2)
        model = keras.Sequential([keras.Input((2,)), keras.layers.TorchModuleWrapper(norm)])
        norm.running_mean.fill_(hvd.rank() + 1)
        state = hvd.elastic.KerasState(model)
        thin.broadcast_global_variables(1, model)
        assert norm.running_mean.tolist() == [2, 2]
        state.restore()
        assert norm.running_mean.tolist() == [hvd.rank() + 1] * 2

    on("keras3-torch", 2, run)


def test_local_variables_keep_their_slots(on, setup):
    def run():
        def trained(kind, callbacks):
            model = oracle.build_model()
            head = model.layers[-1]
            optimizer = hvd.PartialDistributedOptimizer(kind(0.1), local_layers=[head])
            model.compile(optimizer, "mse", run_eagerly=True)
            oracle.fit(model, oracle.own, range(2), callbacks=callbacks(head.weights))
            return model

        def broadcasting(local):
            return [hvd.callbacks.BroadcastGlobalVariablesCallback(0, local_variables=local)]

        kinds = [keras.optimizers.Adam]
        if setup == "keras2":
            kinds.append(keras.optimizers.legacy.Adam)
        for kind in kinds:
            # The ranks start alike, so the callback has nothing to change. Nor has `sync`.
            expected, model = trained(kind, lambda _: []), trained(kind, broadcasting)
            state = hvd.elastic.KerasState(model)
            state.sync()
            state.restore()
            oracle.assert_close(model.get_weights(), expected.get_weights(), 0)
            oracle.assert_close(model.optimizer.variables, expected.optimizer.variables, 0)
            with pytest.raises(ValueError, match="only one rank's values of the local variables"):
                as_next_job(state, state)

    on(setup, 2, run)


@pytest.mark.parametrize("setup", ["keras3-torch", "keras2"])
def test_a_local_layer_keeps_its_statistics(on, setup):
    def run():
        norm = keras.layers.BatchNormalization(momentum=0.5)
        model = keras.Sequential([keras.Input((1,)), norm, keras.layers.Dense(1)])
        optimizer = hvd.PartialDistributedOptimizer(keras.optimizers.SGD(), local_layers=[norm])
        model.compile(optimizer, "mse", run_eagerly=True)
        inputs = np.full((1 + hvd.rank(), 1), 4.0 + 4 * hvd.rank())
        model.fit(inputs, inputs, 1, verbose=0, callbacks=[hvd.callbacks.MetricAverageCallback()])
        hvd.elastic.KerasState(model).sync()
        return norm.moving_mean.numpy().item()

    assert on(setup, 2, run) == [2, 6]


def test_a_state_has_every_optimizer_and_all_that_it_counts(on, setup):
    def run():
        def built():
            model = oracle.build_model()
            scaled = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.Adam(0.1))
            model.compile(scaled, "mse", run_eagerly=True)
            model.second = keras.optimizers.Nadam(0.1)
            return model

        def step(model):
            oracle.fit(model, oracle.own, [0])
            bias = model.trainable_weights[-1]
            model.second.apply_gradients([(bias * 1.0, bias)])

        first, second = built(), built()
        step(first)
        as_next_job(hvd.elastic.KerasState(second), hvd.elastic.KerasState(first))
        step(first)
        step(second)
        oracle.assert_close(second.get_weights(), first.get_weights(), 1e-6)
        if setup == "keras2":
            assert int(second.optimizer.dynamic_counter) == 2

    on(setup, 1, run)
