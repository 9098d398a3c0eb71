"""MetricAverageCallback, against one process on all the data."""

import numpy as np
import pytest

import hvd as thin
from tests.harness.remote import hvd_keras as hvd
from tests.harness.remote import keras, oracle


def test_unequal_shards_give_the_metrics_of_all_the_data(on, setup):
    def run():
        def compiled(optimizer):
            layers = [keras.Input((2,)), keras.layers.Dense(1, "sigmoid", True, "ones")]
            model, metrics = keras.Sequential(layers), keras.metrics
            kinds = [metrics.AUC, metrics.Precision, metrics.RootMeanSquaredError]
            named = [kind(name=kind.__name__) for kind in (*kinds, metrics.TruePositives)]
            model.compile(optimizer, "binary_crossentropy", metrics=named, run_eagerly=True)
            return model

        def history(model, train, test, callbacks=()):
            options = {"validation_data": (x[test], y[test]), "callbacks": list(callbacks)}
            return model.fit(x[train], y[train], 16, 2, verbose=0, **options).history

        rng = np.random.default_rng(0)
        x, y = rng.normal(size=(60, 2)), rng.integers(2, size=(60, 1)).astype("float32")
        expected = history(compiled(keras.optimizers.SGD(0.0)), slice(30), slice(30, 60))
        shards = [(slice(5), slice(30, 57)), (slice(5, 30), slice(57, 60))][hvd.rank()]
        model = compiled(hvd.DistributedOptimizer(keras.optimizers.SGD(0.0)))
        found = history(model, *shards, [hvd.callbacks.MetricAverageCallback()])
        assert found.keys() == expected.keys()
        for name, series in expected.items():
            share = 0.5 if "TruePositives" in name else 1  # a count stays Horovod's mean
            np.testing.assert_allclose(found[name], np.multiply(series, share), 1e-5, err_msg=name)

    on(setup, 2, run)


@pytest.mark.parametrize(
    ("setup", "is_sized"), [("keras3", False), ("keras3-torch", True), ("keras2", False)]
)
def test_training_goes_on_after_unequal_epochs(on, setup, is_sized):
    def run():
        def make():
            return keras.optimizers.SGD(0.1, momentum=0.9)

        model = oracle.build_model()
        model.compile(hvd.DistributedOptimizer(make(), sparse_as_dense=True), "mse")
        steps, test = range(1 + hvd.rank()), oracle.data([9], [0])
        options = {"validation_data": test, "callbacks": [hvd.callbacks.MetricAverageCallback()]}
        if is_sized:
            oracle.fit(model, oracle.own, steps, epochs=2, **options)
        else:
            for _ in range(2):
                model.fit((oracle.own(step) for step in steps), verbose=0, **options)
        # A rank that has joined adds zeros to the average.
        plain = oracle.build_model()
        plain.compile(make(), "mse", run_eagerly=True)
        for weight in [1.0, 0.0] * 2:
            weights = np.repeat([weight, 1.0], oracle.BATCH)
            plain.train_on_batch(*oracle.joined(1 - int(weight)), sample_weight=weights)
        oracle.assert_replicated(model.get_weights(), plain.get_weights())
        loss = plain.evaluate(*test, verbose=0)
        assert model.history.history["val_loss"][-1] == pytest.approx(loss, 1e-4)

    on(setup, 2, run)


@pytest.mark.parametrize("setup", ["keras3-torch", "keras2"])
def test_unequal_epochs_keep_local_layers_and_have_one_schedule(on, setup):
    def run():
        model = oracle.build_model()
        sgd = keras.optimizers.SGD(0.1)
        optimizer = hvd.PartialDistributedOptimizer(sgd, local_layers=[model.layers[-1]])
        model.compile(optimizer, "mse")
        warm_up = hvd.callbacks.LearningRateWarmupCallback(0.1, 2)
        callbacks = [warm_up, hvd.callbacks.MetricAverageCallback()]
        oracle.fit(model, oracle.own, range(2 + hvd.rank()), epochs=2, callbacks=callbacks)
        oracle.assert_replicated(model.get_weights()[:3], model.get_weights()[:3])
        return warm_up.steps_per_epoch, float(model.get_weights()[-1][0])

    (steps, bias), (other_steps, other_bias) = on(setup, 2, run)
    assert steps == other_steps == 3
    assert bias != other_bias


@pytest.mark.parametrize("setup", ["keras3-torch"])
def test_a_rank_with_fewer_epochs_joins_for_good(on, setup):
    def run():
        model = oracle.build_model()
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.0)), "mse")
        callbacks = [hvd.callbacks.MetricAverageCallback()]
        steps = range(2 - hvd.rank())
        losses = oracle.fit(model, oracle.own, steps, epochs=1 + hvd.rank(), callbacks=callbacks)
        losses = losses.history["loss"]
        assert thin.join() == 1
        first, second = (
            model.evaluate(*oracle.data(*part), verbose=0) for part in (([0, 1], [0]), ([0], [1]))
        )
        assert losses == pytest.approx([(2 * first + second) / 3, second][: 1 + hvd.rank()], 1e-5)

    on(setup, 2, run)
