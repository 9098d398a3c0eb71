"""A wrapper's arguments and pending passes outlast a save, and so does what it is given to wrap."""

import numpy as np
import pytest

from tests.harness.remote import hvd_keras as hvd
from tests.harness.remote import keras, oracle, tf

ROWS = np.random.default_rng(0).normal(size=(2, 12, 4)).astype("float32")  # by rank


def build():
    ones = {"kernel_initializer": "ones"}
    layers = keras.layers.Dense(2, **ones), keras.layers.Dense(1, **ones)
    return keras.Sequential([keras.Input((3,)), *layers])


def compiled(optimizer, model=None):
    model = model or build()
    model.compile(optimizer, keras.losses.MeanSquaredError())
    return model


def accumulating(**options):
    adam = keras.optimizers.Adam(0.05)
    return hvd.DistributedOptimizer(adam, backward_passes_per_step=2, **options)


def fit(model, start, stop, **options):
    rows = ROWS[hvd.rank(), start:stop]
    model.fit(rows[:, :3], rows[:, 3:], batch_size=1, shuffle=False, verbose=0, **options)
    return model.get_weights()


def by_batches(model, start, stop):
    for row in ROWS[hvd.rank(), start:stop, None]:
        model.train_on_batch(row[:, :3], row[:, 3:])
    return model.get_weights()


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_the_arguments_are_saved(on, setup, suffix, tmp_path):
    def run():
        model, path = build(), str(tmp_path / f"{hvd.rank()}.{suffix}")
        options = {
            "op": hvd.Sum,
            "compression": hvd.Compression.fp16,
            "local_layers": model.layers[1],
        }
        optimizer = hvd.PartialDistributedOptimizer(keras.optimizers.SGD(0.01), **options)
        optimizer.register_local_var(model.weights[1])
        fit(compiled(optimizer, model), 0, 2)
        model.save(path)
        oracle.assert_close(fit(hvd.load_model(path), 2, 4), fit(model, 2, 4), 0)
        assert type(keras.models.load_model(path).optimizer) is type(keras.optimizers.SGD())

    on(setup, 2, run)


def test_a_keras_2_saved_model_has_the_arguments(on, tmp_path):
    def run():
        sgd, path = keras.optimizers.SGD(0.01), str(tmp_path / str(hvd.rank()))
        model = compiled(hvd.DistributedOptimizer(sgd, op=hvd.Sum, backward_passes_per_step=2))
        fit(model, 0, 3)
        model.save(path)
        oracle.assert_replicated(fit(hvd.load_model(path), 3, 6), fit(model, 3, 6), 0)

    on("keras2", 2, run)


def test_the_process_set_is_saved(on, tmp_path):
    def run():
        own = [hvd.add_process_set([rank]) for rank in range(2)][hvd.rank()]
        model = compiled(hvd.DistributedOptimizer(keras.optimizers.SGD(0.01), process_set=own))
        paths = [str(tmp_path / f"{rank}.keras") for rank in range(2)]
        model.save(paths[hvd.rank()])
        oracle.assert_close(fit(hvd.load_model(paths[hvd.rank()]), 0, 2), fit(model, 0, 2), 0)
        hvd.allreduce(0.0)
        with pytest.raises(ValueError, match="load on its members"):
            hvd.load_model(paths[1 - hvd.rank()])

    on("keras3-torch", 2, run)


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_one_ranks_file_from_the_end_of_an_epoch_has_all_pending_passes(
    on, setup, suffix, tmp_path
):
    def run():
        path = str(tmp_path / f"model.{suffix}")
        expected = fit(compiled(accumulating()), 0, 6)
        saves = [keras.callbacks.ModelCheckpoint(path)] if hvd.rank() == 0 else []
        fit(compiled(accumulating()), 0, 3, callbacks=saves)
        hvd.allreduce(0.0)
        oracle.assert_replicated(fit(hvd.load_model(path), 3, 6), expected)
        model = hvd.load_model(path) if hvd.rank() == 0 else compiled(accumulating())
        callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
        oracle.assert_replicated(fit(model, 3, 6, callbacks=callbacks), expected)

    on(setup, 2, run)


def test_passes_saved_at_any_other_time_are_the_ranks_own(on, setup, tmp_path):
    def run():
        def scaled():
            return keras.mixed_precision.LossScaleOptimizer(accumulating(), initial_scale=4)

        paths = [str(tmp_path / f"{rank}.weights.h5") for rank in range(2)]
        model = compiled(scaled())
        by_batches(model, 0, 3)
        model.save_weights(paths[hvd.rank()])
        expected = by_batches(model, 3, 6)
        model.load_weights(paths[hvd.rank()])
        oracle.assert_replicated(by_batches(model, 3, 6), expected, 0)

        model.load_weights(paths[1 - hvd.rank()])
        with pytest.raises(Exception, match="drop_pending_passes"):  # in a step already traced
            by_batches(model, 3, 6)
        with pytest.raises(ValueError, match=f"only those of rank {1 - hvd.rank()} of 2"):
            fit(model, 3, 6)
        model.optimizer.inner_optimizer.drop_pending_passes()
        oracle.assert_replicated(fit(model, 3, 5), model.get_weights())

    on(setup, 2, run)


def test_a_loop_of_the_programs_own_resumes_from_the_root_alone(on, setup, tmp_path):
    def run():
        import hvd as thin

        def resumed(path):
            model = compiled(accumulating())
            model.optimizer.build(model.trainable_variables)
            if hvd.rank() == 0:
                model.load_weights(path)
            state = [*model.weights, *model.optimizer.variables]
            values = thin.broadcast_object([variable.numpy() for variable in state])
            for variable, value in zip(state, values, strict=True):
                variable.assign(value)
            return model

        shared, own = (str(tmp_path / f"{name}{hvd.rank()}.weights.h5") for name in "ab")
        model = compiled(accumulating())
        fit(model, 0, 3)
        model.save_weights(shared)
        expected = by_batches(model, 3, 5)
        model.save_weights(own)
        oracle.assert_replicated(by_batches(resumed(shared), 3, 5), expected)
        with pytest.raises(ValueError, match="only those of rank 0 of 2"):
            by_batches(resumed(own), 5, 6)

    on(setup, 2, run)


@pytest.mark.parametrize(
    ("setup", "is_async"), [("keras3", False), ("keras2", False), ("keras2", True)]
)
def test_a_tensorflow_checkpoint_has_the_pending_passes(on, setup, is_async, tmp_path):
    def run():
        first, second = (compiled(accumulating()) for _ in range(2))
        fit(first, 0, 3)
        checkpoint = tf.train.Checkpoint(model=first, optimizer=first.optimizer)
        options = tf.train.CheckpointOptions(enable_async=is_async)
        checkpoint.write(path := str(tmp_path / str(hvd.rank())), options)
        checkpoint.sync()
        second.optimizer.build(second.trainable_variables)
        checkpoint = tf.train.Checkpoint(model=second, optimizer=second.optimizer)
        checkpoint.read(path).expect_partial().assert_existing_objects_matched()
        oracle.assert_replicated(fit(second, 3, 6), fit(first, 3, 6), 0)

    on(setup, 2, run)


def test_unequal_epochs_share_no_passes_and_do_not_wait(on, setup):
    def run():
        import hvd as thin

        model = compiled(accumulating())
        for start, stop in [[(0, 3), (3, 4)], [(0, 6)]][hvd.rank()]:
            fit(model, start, stop)
        return thin.join(), int(model.optimizer.iterations.numpy())

    assert on(setup, 2, run) == [(1, 4), (1, 6)]


def test_a_wrapper_takes_over_the_state_of_its_optimizer(on, setup, tmp_path):
    def run():
        path = str(tmp_path / f"{hvd.rank()}.keras")
        model = compiled(accumulating())
        fit(model, 0, 3)
        model.save(path)
        loaded = keras.models.load_model(path)
        compiled(hvd.DistributedOptimizer(loaded.optimizer, backward_passes_per_step=2), loaded)
        oracle.assert_replicated(fit(loaded, 3, 6), fit(model, 3, 6), 0)

        # As in Horovod, it starts afresh on another model.
        other = compiled(hvd.DistributedOptimizer(model.optimizer))
        fresh = compiled(hvd.DistributedOptimizer(keras.optimizers.Adam(0.05)))
        oracle.assert_replicated(fit(other, 0, 2), fit(fresh, 0, 2), 0)

    on(setup, 2, run)


def test_a_stepped_legacy_optimizer_in_a_loss_scale(on):
    def run():
        def stepped():
            adam = keras.optimizers.legacy.Adam(0.05)
            model = compiled(keras.mixed_precision.LossScaleOptimizer(adam, initial_scale=4))
            model.train_on_batch(ROWS[0, :, :3], ROWS[0, :, 3:])
            return model

        alone, model = stepped(), stepped()
        alone.train_on_batch(ROWS[:, 0, :3], ROWS[:, 0, 3:])
        compiled(hvd.DistributedOptimizer(model.optimizer), model)
        oracle.assert_replicated(by_batches(model, 0, 1), alone.get_weights())

    on("keras2", 2, run)
