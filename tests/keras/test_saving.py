"""Saved models: resuming from them, loading them without hvd, and those that Horovod wrote."""

import json
import operator
import zipfile

import numpy as np
import pytest

from tests.harness.remote import hvd_keras as hvd
from tests.harness.remote import keras, oracle
from tests.keras import horovod_models


def compiled(optimizer, seed=0):
    model = oracle.build_model(seed)
    model.compile(optimizer, keras.losses.MeanSquaredError())
    return model


def saved_configuration(path):
    if path.endswith(".keras"):
        return json.loads(zipfile.ZipFile(path).read("config.json"))["compile_config"]["optimizer"]
    import h5py

    with h5py.File(path) as file:
        return json.loads(file.attrs["training_config"])["optimizer_config"]


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_resuming_equals_an_uninterrupted_run(on, setup, suffix, tmp_path):
    def run():
        def fresh(seed):
            return compiled(hvd.DistributedOptimizer(keras.optimizers.Adam(0.05)), seed)

        path = str(tmp_path / f"model.{suffix}")
        uninterrupted = fresh(0)
        oracle.fit(uninterrupted, oracle.own, range(3))
        if hvd.rank() == 0:
            uninterrupted.save(path)
        hvd.allreduce(0.0)
        oracle.fit(uninterrupted, oracle.own, range(3, 6))
        for loaders in ([0, 1], [0]):
            model = hvd.load_model(path) if hvd.rank() in loaders else fresh(seed=1)
            callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
            oracle.fit(model, oracle.own, range(3, 6), callbacks=callbacks)
            oracle.assert_replicated(model.get_weights(), uninterrupted.get_weights(), 1e-6)

    on(setup, 2, run)


@pytest.mark.parametrize("kind", ["Adam", "legacy.Adam"])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_resuming_from_a_saved_model_equals_one_process(on, kind, is_scaled, tmp_path):
    def run():
        def plain():
            optimizer = operator.attrgetter(kind)(keras.optimizers)(0.05)
            scaler = keras.mixed_precision.LossScaleOptimizer
            return scaler(optimizer, initial_scale=4) if is_scaled else optimizer

        def dense(optimizer):
            keras.utils.set_random_seed(0)
            model = keras.Sequential([keras.Input((2,)), *map(keras.layers.Dense, (3, 1))])
            model.compile(optimizer, "mse")
            return model

        expected, model = dense(plain()), dense(hvd.DistributedOptimizer(plain()))
        oracle.fit(expected, oracle.joined, range(6))
        oracle.fit(model, oracle.own, range(3))
        model.save(path := tmp_path / str(hvd.rank()))
        model = hvd.load_model(path)
        oracle.fit(model, oracle.own, range(3, 6))
        oracle.assert_replicated(model.get_weights(), expected.get_weights())
        if is_scaled:
            assert model.optimizer.dynamic_counter.numpy() == 6

    on("keras2", 2, run)


def test_a_saved_models_optimizer_that_does_not_suit_its_weights(on, tmp_path):
    def run():
        model = compiled(keras.optimizers.Adam())
        model.save(tmp_path / "new")
        assert len(hvd.load_model(tmp_path / "new").optimizer.variables) == 1
        oracle.fit(model, oracle.own, [0])
        model.layers[0].trainable = False
        model.save(tmp_path / "frozen")
        with pytest.raises(ValueError, match="do not suit the model's trainable weights"):
            hvd.load_model(tmp_path / "frozen")

    on("keras2", 1, run)


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_the_file_is_that_of_a_plain_optimizer(on, setup, suffix, tmp_path):
    def run():
        @keras.utils.register_keras_serializable("tests")
        class Registered(keras.optimizers.SGD):
            pass

        kinds = [keras.optimizers.Adam, Registered]
        if setup == "keras2":
            kinds.append(keras.optimizers.legacy.Adam)
        for kind in kinds:
            paths = [str(tmp_path / f"{name}.{suffix}") for name in ("plain", "distributed")]
            compiled(kind(name="x")).save(paths[0])
            compiled(hvd.DistributedOptimizer(kind(name="x"))).save(paths[1])
            assert saved_configuration(paths[1]) == saved_configuration(paths[0])
            assert type(keras.models.load_model(paths[1]).optimizer) is type(kind())

    on(setup, 1, run)


def test_every_optimizer_of_a_loaded_model_is_distributed(on, tmp_path):
    def run():
        class Pair(keras.Sequential):
            def compile_from_config(self, config):
                super().compile_from_config(config)
                self.second_optimizer = keras.optimizers.SGD(0.1)

        pair = Pair([keras.Input((2,), dtype="int32"), compiled(keras.optimizers.SGD(0.1))])
        pair.compile(keras.optimizers.SGD(0.1), "mse")
        path = str(tmp_path / f"{hvd.rank()}.keras")
        pair.save(path)
        loaded = hvd.load_model(path, custom_objects={"Pair": Pair})
        bias = loaded.trainable_weights[-1]
        for optimizer in (loaded.optimizer, loaded.second_optimizer, loaded.layers[0].optimizer):
            expected = bias.numpy() - 0.05
            optimizer.apply([keras.ops.ones(1) * hvd.rank()], [bias])
            oracle.assert_replicated([bias], [expected])

    on("keras3", 2, run)


def test_custom_optimizers_and_from_config(on, setup, tmp_path):
    def run():
        class Unregistered(keras.optimizers.SGD):
            pass

        wrapped = hvd.DistributedOptimizer(Unregistered(0.1))
        path = str(tmp_path / f"{hvd.rank()}.keras")
        compiled(wrapped).save(path)
        expected = compiled(keras.optimizers.SGD(0.1))
        oracle.fit(expected, oracle.joined, [0])
        rebuilt = compiled(type(wrapped).from_config(wrapped.get_config()))
        for model in (hvd.load_model(path, custom_optimizers=[Unregistered]), rebuilt):
            assert isinstance(model.optimizer, Unregistered)
            oracle.fit(model, oracle.own, [0])
            oracle.assert_replicated(model.get_weights(), expected.get_weights())

    on(setup, 2, run)


@pytest.mark.parametrize("file", ["adam.keras", "adam.h5", "legacy_adam.h5", "legacy_nadam.h5"])
def test_models_that_horovod_saved_resume_as_they_did_there(on, setup, file):
    def run():
        path = horovod_models.FOLDER / file
        model = hvd.load_model(str(path))
        horovod_models.train(model, hvd.rank(), range(3, 6))
        oracle.assert_replicated(model.get_weights(), np.load(path.with_suffix(".npz")).values())

    on(setup, 2, run)


@pytest.mark.parametrize("setup", ["keras3", "keras3-torch"])
def test_keras_3_goes_on_with_keras_2s_optimizers_also_from_its_own_save(on, setup, tmp_path):
    def run():
        names = "decaying_adam", "decaying_sgd", "legacy_nadam", "nadam", "sgd", "adafactor", "ftrl"
        files = [*(f"{name}.h5" for name in names), "nadam.keras"]
        for path in (horovod_models.FOLDER / file for file in files):
            model, again = hvd.load_model(str(path)), str(tmp_path / f"{hvd.rank()}.keras")
            model.run_eagerly = True
            horovod_models.train(model, hvd.rank(), [3, 4])
            model.save(again)
            model = hvd.load_model(again)
            model.run_eagerly = path.stem not in ("decaying_sgd", "legacy_nadam")
            horovod_models.train(model, hvd.rank(), [5])
            expected = np.load(path.with_suffix(".npz")).values()
            oracle.assert_replicated(model.get_weights(), expected)

    on(setup, 2, run)


@pytest.mark.parametrize("setup", ["keras3"])
def test_an_optimizers_state_is_loaded_whole_or_refused(on, setup, tmp_path):
    def run():
        path = str(tmp_path / "model.h5")
        compiled(keras.optimizers.Adam()).save(path)  # before its first step
        assert hvd.load_model(path).optimizer.iterations.numpy() == 0
        model = compiled(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(momentum=0.5)))
        oracle.fit(model, oracle.own, [0])
        model.save(path)
        oracle.assert_close(hvd.load_model(path).optimizer.variables, model.optimizer.variables, 0)
        model.layers[0].trainable = False
        model.save(path)
        with pytest.raises(ValueError, match="do not suit the model's trainable weights"):
            hvd.load_model(path)

    on(setup, 1, run)


def test_a_keras_file_with_horovods_legacy_optimizer_which_has_no_state(on, setup):
    def run():
        model = hvd.load_model(str(horovod_models.FOLDER / "legacy_adam.keras"), legacy_opts=True)
        twin = hvd.load_model(str(horovod_models.FOLDER / "legacy_adam.h5"))
        oracle.assert_close(model.get_weights(), twin.get_weights(), 0)
        horovod_models.train(model, hvd.rank(), range(2))
        oracle.assert_replicated(model.get_weights(), model.get_weights())
        return type(model.optimizer).__name__, model.optimizer.iterations.numpy()

    assert on(setup, 2, run) == [("Adam", 2)] * 2
