"""The examples of the page on TensorFlow, and what the page on migrating says of Keras 2 and 3."""

import contextlib
import os

import numpy as np
import pytest

from tests.harness.docs import examples
from tests.harness.remote import hvd as hvd_tensorflow
from tests.harness.remote import hvd_keras as hvd
from tests.harness.remote import keras, oracle, tf


@contextlib.contextmanager
def within(folder):
    previous = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(previous)


@pytest.mark.parametrize(
    ("setup", "style"), [("tensorflow", "fit"), ("keras3-torch", "fit"), ("tensorflow", "tape")]
)
def test_an_example_learns_to_add_its_inputs(on, setup, style, tmp_path):
    source = dict(zip(("fit", "tape"), examples("tensorflow"), strict=True))[style]

    def run():
        script = tmp_path / f"train_{hvd.rank()}.py"  # AutoGraph reads a function's source
        script.write_text(source)
        with within(tmp_path):
            exec(compile(source, script, "exec"), names := {"__name__": "train"})
        oracle.assert_replicated(names["model"].get_weights(), [np.ones((4, 1)), np.zeros(1)], 0.02)

    on(setup, 2, run)


def compiled(optimizer, **options):
    model = oracle.build_model()
    model.compile(optimizer, "mse", **options)
    return model


def test_keras_2_habits_train_as_one_process_under_tf_keras(on, tmp_path):
    def train(wrap, source, **options):
        backend = tf.keras.backend
        optimizer = wrap(tf.keras.optimizers.legacy.SGD(lr=0.4, momentum=0.9, decay=0.1))
        model = compiled(optimizer, experimental_run_tf_function=False)
        backend.set_value(optimizer.lr, backend.get_value(optimizer.lr) / 2)
        model.fit_generator((source(step) for step in range(3)), 3, workers=1, **options)
        optimizer.lr = 0.05
        words, targets = source(3)
        weights = model.trainable_variables
        optimizer.minimize(lambda: tf.reduce_mean((model(words) - targets) ** 2), weights)
        hvd_tensorflow.broadcast_variables(optimizer.variables(), 0)
        return model

    def run():
        from tensorflow import keras as imported

        assert imported.Model is keras.Model
        folder = tmp_path / str(hvd.rank())
        callbacks = [
            hvd.callbacks.BroadcastGlobalVariablesCallback(0),
            tf.keras.callbacks.ModelCheckpoint(str(folder), period=1),
        ]
        model = train(hvd.DistributedOptimizer, oracle.own, callbacks=callbacks)
        oracle.assert_replicated(model.weights, train(lambda plain: plain, oracle.joined).weights)

        assert float(hvd.load_model(str(folder)).optimizer.decay) == pytest.approx(0.1)
        model.save_weights(folder / "w.h5")
        model.metrics[0].reset_states()
        scaler = tf.keras.mixed_precision.LossScaleOptimizer(model.optimizer)
        assert scaler.get_unscaled_gradients([scaler.get_scaled_loss(tf.ones([]))]) == [1]
        assert callable(tf.compat.v1.keras.backend.set_session)
        v1 = hvd_tensorflow.DistributedOptimizer(tf.compat.v1.train.AdamOptimizer())
        oracle.fit(compiled(v1), oracle.own, range(1))

    on("keras2", 2, run)


def test_keras_3_lacks_those_habits_and_has_their_replacements(on, tmp_path):
    def run():
        optimizers, backend = keras.optimizers, tf.keras.backend
        sgd = optimizers.SGD(learning_rate=0.5)
        model, scaler = compiled(sgd), optimizers.LossScaleOptimizer(optimizers.SGD(1.0))
        checkpoint, name = keras.callbacks.ModelCheckpoint, str(tmp_path / "model.keras")
        for habit in (
            lambda: compiled(sgd, experimental_run_tf_function=False),
            lambda: sgd.lr,
            lambda: optimizers.Adam(lr=0.1),
            lambda: sgd.variables(),
            lambda: keras.backend.get_value,
            lambda: backend.set_value(sgd.learning_rate, 0.1),
            lambda: tf.keras.optimizers.legacy.SGD(),
            lambda: compiled(tf.compat.v1.train.AdamOptimizer()),
            lambda: sgd.minimize,
            lambda: scaler.get_scaled_loss,
            lambda: scaler.get_unscaled_gradients,
            lambda: model.fit_generator,
            lambda: oracle.fit(model, oracle.own, range(1), workers=2),
            lambda: model.save(tmp_path / "folder"),
            lambda: model.save_weights(tmp_path / "w.h5"),
            lambda: checkpoint(name, period=2),
            lambda: keras.metrics.Mean().reset_states,
            lambda: tf.compat.v1.keras.backend.set_session,
        ):
            with pytest.raises((AttributeError, ImportError, TypeError, ValueError)):
                habit()
        sgd.lr = 0.1
        assert sgd.learning_rate.numpy() == 0.5
        with pytest.warns(UserWarning, match="decay"):
            optimizers.SGD(decay=0.1)

        sgd.learning_rate.assign(0.25)
        assert any(variable is sgd.learning_rate for variable in sgd.variables)
        assert optimizers.schedules.InverseTimeDecay(1.0, 1, 0.5)(2) == 0.5
        weight = keras.Variable(3.0)
        with tf.GradientTape() as tape:
            loss = scaler.scale_loss(2 * weight)
        scaler.apply_gradients([(tape.gradient(loss, weight), weight)])
        assert weight.numpy() == 1
        assert keras.utils.PyDataset(workers=2).workers == 2
        model.save(name)
        model.save_weights(tmp_path / "w.weights.h5")
        checkpoint(name, save_freq=2)
        keras.metrics.Mean().reset_state()

    on("keras3", 1, run)
