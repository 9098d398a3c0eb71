"""The callbacks, in each Keras."""

import numpy as np
import pytest

from tests.harness.remote import hvd_keras as hvd
from tests.harness.remote import keras, oracle


def test_later_callbacks_see_the_mean_of_the_metrics(on, setup):
    def run():
        def add_entries(epoch, logs):
            logs.update(own_loss={"value": float(logs["loss"])}, text="kept")
            if hvd.rank():
                logs["on_some"] = float(hvd.rank())

        model = oracle.build_model()
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse")
        first = keras.callbacks.LambdaCallback(on_epoch_end=add_entries)
        callbacks = [first, hvd.callbacks.MetricAverageCallback()]
        history = oracle.fit(model, oracle.own, range(2), callbacks=callbacks).history
        return {name: values[0] for name, values in history.items()}

    logs = on(setup, 3, run)
    own = [float(np.float32(log["own_loss"]["value"])) for log in logs]
    assert len(set(own)) == 3
    assert [log["loss"] for log in logs] == [pytest.approx(np.mean(own))] * 3
    assert [(log["text"], log.get("on_some")) for log in logs] == [
        ("kept", value) for value in (None, 1.5, 1.5)
    ]


def test_warm_up_and_schedules(on, setup):
    def run():
        model, rates = oracle.build_model(), []
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(9.0, momentum=0.9)), "mse")

        def note_rate(batch, logs):
            rates.append(float(model.optimizer.learning_rate.numpy()))

        schedule = hvd.callbacks.LearningRateScheduleCallback
        callbacks = [
            hvd.callbacks.LearningRateWarmupCallback(0.08, warmup_epochs=2),
            schedule(0.08, 0.5, start_epoch=2, end_epoch=4),
            schedule(0.08, lambda epoch: 1 / epoch, start_epoch=4, staircase=False),
            keras.callbacks.LambdaCallback(on_batch_begin=note_rate),
        ]
        history = oracle.fit(model, oracle.own, range(2), epochs=5, callbacks=callbacks).history
        expected = [0.05, 0.06, 0.07, 0.08, 0.08, 0.08, 0.04, 0.04, 0.02, 0.08 / 4.5]
        assert rates == pytest.approx(expected)
        assert history["lr"] == pytest.approx(expected[1::2])

        # With the correction, the velocity is in effect a sum of gradients, not of past steps.
        plain = oracle.build_model()
        plain.compile(keras.optimizers.SGD(1.0), "mse")
        weights, velocities = plain.get_weights(), [0] * 5
        for step, rate in enumerate(expected):
            plain.train_on_batch(*oracle.joined(step % 2))
            gradients = [w - after for w, after in zip(weights, plain.get_weights(), strict=True)]
            velocities = [0.9 * v + g for v, g in zip(velocities, gradients, strict=True)]
            weights = [w - rate * v for w, v in zip(weights, velocities, strict=True)]
            plain.set_weights(weights)
        oracle.assert_replicated(model.get_weights(), weights)

    on(setup, 2, run)


def test_momentum_correction_spares_moments_that_hold_no_rate(on):
    """Muon has a `momentum`, but averages plain gradients, and keeps Adam's moments beside them."""

    def run():
        if not hasattr(keras.optimizers, "Muon"):
            return
        model, plain = oracle.build_model(), oracle.build_model()
        model.compile(hvd.DistributedOptimizer(keras.optimizers.Muon(0.1)), "mse")
        plain.compile(keras.optimizers.Muon(0.1), "mse")
        ours = hvd.callbacks.LearningRateScheduleCallback(0.1, 0.5)
        theirs = keras.callbacks.LearningRateScheduler(lambda epoch, _: 0.1 * 0.5**epoch)
        for each, schedule in (model, ours), (plain, theirs):
            oracle.fit(each, oracle.own, range(2), epochs=3, callbacks=[schedule])
        oracle.assert_close(model.get_weights(), plain.get_weights())

    on("keras3", 1, run)


def test_a_model_that_its_first_batch_builds_is_broadcast(on, setup):
    def run():
        model = keras.Sequential([keras.layers.Dense(2), keras.layers.BatchNormalization()])
        model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam()), "mse")
        words, _ = oracle.own(0)
        callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank=1)]
        model.fit(words.astype("float32"), words * 2.0, callbacks=callbacks, verbose=0)
        state = oracle.arrays([*model.weights, *model.optimizer.variables])
        oracle.assert_replicated(state, state)

    on(setup, 2, run)


@pytest.mark.parametrize("setup", ["keras3", "keras2"])
def test_the_roots_learning_rate_is_broadcast(on, setup):
    def run():
        kinds = [keras.optimizers.SGD]
        if setup == "keras2":
            kinds.append(keras.optimizers.legacy.SGD)
        plain = oracle.build_model()
        plain.compile(keras.optimizers.SGD(0.01), "mse")
        oracle.fit(plain, oracle.joined, range(2))
        for kind in kinds:
            # As if the root alone had loaded a model whose rate had been lowered.
            model = oracle.build_model()
            model.compile(hvd.DistributedOptimizer(kind(0.1 if hvd.rank() else 0.01)), "mse")
            callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
            oracle.fit(model, oracle.own, range(2), callbacks=callbacks)
            oracle.assert_replicated(model.get_weights(), plain.get_weights())

    on(setup, 2, run)


def test_a_plain_optimizer_is_refused_if_ranks_part_and_the_best_model_is_kept(on, setup, tmp_path):
    def run():
        model = oracle.build_model()
        model.compile(keras.optimizers.SGD(), "mse")
        best = hvd.callbacks.BestModelCheckpoint("loss", 0, "min")
        best.filepath = str(tmp_path / f"{hvd.rank()}.keras")
        callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0), best]
        oracle.fit(model, oracle.joined, [0], callbacks=callbacks)  # the same on all ranks
        oracle.assert_close(hvd.load_model(best.filepath).get_weights(), model.get_weights(), 0)
        warm_up = hvd.callbacks.LearningRateScheduleCallback(0.1, lambda e: e, staircase=False)
        with pytest.raises(ValueError, match="not distributed, and ranks 0 and 1 train apart"):
            oracle.fit(model, oracle.own, range(2), callbacks=[callbacks[0], warm_up])
        with pytest.raises(ValueError, match="initial_lr is None"):
            hvd.callbacks.LearningRateWarmupCallback(None)
        with pytest.raises(ValueError, match="local_variables holds a str"):
            hvd.callbacks.BroadcastGlobalVariablesCallback(0, local_variables=["kernel"])

    on(setup, 2, run)


@pytest.mark.parametrize("setup", ["keras3-torch"])
def test_a_script_may_average_the_weights_instead_of_the_gradients(on, setup):
    def run():
        def average(epoch, logs):
            model.set_weights([hvd.allreduce(weight) for weight in model.get_weights()])

        model = oracle.build_model()
        model.compile(keras.optimizers.SGD(), "mse")
        callbacks = [
            hvd.callbacks.BroadcastGlobalVariablesCallback(0),
            keras.callbacks.LambdaCallback(on_epoch_end=average),
        ]
        oracle.fit(model, oracle.own, range(2), epochs=2, callbacks=callbacks)
        oracle.assert_replicated(model.get_weights(), model.get_weights())

    on(setup, 2, run)
