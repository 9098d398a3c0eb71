"""An epoch that is interrupted and resumed trains on each batch once."""

import os
import pickle
from unittest import mock

import numpy as np
import pytest

from tests.harness.remote import hvd_keras as hvd
from tests.harness.remote import keras

STEPS = 8
INPUTS, TARGETS = np.eye(STEPS, dtype="float32"), np.zeros((STEPS, 1), "float32")


def counting_model(passes=1, **options):
    """Each step on batch i adds the learning rate to weight i."""
    model = keras.Sequential([keras.Input((STEPS,)), keras.layers.Dense(1, None, False, "zeros")])
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), backward_passes_per_step=passes)
    model.compile(optimizer, lambda _, output: -output[:, 0], **options)
    return model


def stream(start, stop):
    return ((INPUTS[[i % STEPS]], TARGETS[:1]) for i in range(start, stop))


def arrays(start):
    return {"x": INPUTS[start:], "y": TARGETS[start:], "batch_size": 1}


def resumed(model, fail_at, first, then, callbacks=lambda: ()):
    """The weights after a `fit` of `first`, and one of `then(state)` after each failure."""
    state = hvd.elastic.KerasState(model, batch=0, epoch=0)

    def fit(options, limit):
        def fail(batch, logs):
            if int(model.optimizer.iterations.numpy()) == limit:
                raise InterruptedError

        elastic = hvd.elastic
        every = [
            elastic.CommitStateCallback(state),
            elastic.UpdateBatchStateCallback(state),
            elastic.UpdateEpochStateCallback(state),
            *callbacks(),
            keras.callbacks.LambdaCallback(on_batch_end=fail),
        ]
        options = {"epochs": 1, "initial_epoch": state.epoch, **options}
        return model.fit(**options, shuffle=False, verbose=0, callbacks=every)

    options = first
    for limit in fail_at:
        with pytest.raises(InterruptedError):
            fit(options, limit)
        state.restore()
        state.batch = pickle.loads(pickle.dumps(state.batch))
        options = then(state)
    fit(options, None)
    assert (state.batch, state.epoch) == (0, options.get("epochs", 1))
    return model.get_weights()[0].ravel().tolist()


def sharing_a_model(**options):
    """A function like `resumed`, whose calls share a model and so one trace."""
    model = counting_model(**options)
    start = hvd.elastic.KerasState(model)

    def run(*arguments):
        start.restore()
        return resumed(model, *arguments)

    return run


def test_whatever_the_script_skips(on, setup):
    def run():
        once, whole, twice = [1.0] * STEPS, arrays(0), arrays(0) | {"epochs": 2}
        after = sharing_a_model()
        assert after([4], whole, lambda state: whole) == once
        assert after([2, 5], whole, lambda state: arrays(state.batch + 1)) == once
        assert after([3, 6], whole, lambda state: arrays(state.batch)) == once
        assert after([1, 8, 11], twice, lambda state: twice) == [2.0] * STEPS

    on(setup, 2, run)


def test_data_of_unknown_length(on, setup):
    def run():
        def finite(start):
            return {"x": stream(start, STEPS)}

        def endless(start, steps=STEPS):
            return {"x": stream(start, 99), "steps_per_epoch": steps}

        once = [1.0] * STEPS
        after = sharing_a_model()
        assert after([3, 5], finite(0), lambda state: finite(0)) == once
        assert after([3, 5], finite(0), lambda state: finite(state.batch + 1)) == once
        assert after([3], endless(0), lambda state: endless(0)) == once
        assert after([3], endless(0), lambda state: endless(3, STEPS - 3)) == once
        if setup != "keras3-torch":  # whose `fit` fetches a batch for every step
            assert after([3, 5], endless(0), lambda state: endless(state.batch + 1)) == once

    on(setup, 2, run)


def test_several_steps_per_execution(on, setup):
    def run():
        after = sharing_a_model(steps_per_execution=3)
        assert after([3], arrays(0), lambda state: arrays(0)) == [1.0] * STEPS
        assert after([6], arrays(0), lambda state: arrays(state.batch + 1)) == [1.0] * STEPS

    on(setup, 1, run)


def test_a_commit_waits_for_the_step_of_accumulated_passes(on, setup):
    def run():
        model, elastic, commits = counting_model(passes=2), hvd.elastic, []
        state = elastic.KerasState(model, batch=0)
        state.commit = lambda: commits.append(state.batch)
        callbacks = [elastic.UpdateBatchStateCallback(state), elastic.CommitStateCallback(state, 3)]
        model.fit(**arrays(0), verbose=0, callbacks=callbacks)
        assert commits == [3, 7, 0]

    on(setup, 1, run)


def test_a_schedule_goes_on_where_it_was(on, setup):
    def run():
        def schedule():
            return [
                hvd.callbacks.LearningRateScheduleCallback(8.0, lambda e: e + 1, staircase=False)
            ]

        rates = [8.0 + batch for batch in range(STEPS)]
        after = sharing_a_model()
        assert after([4], arrays(0), lambda state: arrays(0), schedule) == rates
        assert after([4], arrays(0), lambda state: arrays(4), schedule) == rates

    on(setup, 2, run)


def test_an_epoch_with_no_batch_left_logs_what_it_had_measured(on, setup):
    def run():
        model = counting_model()
        model.set_weights([INPUTS[:, :1]])
        resumed(model, [STEPS], arrays(0), lambda state: arrays(0))
        assert model.history.history["loss"] == [-1 / STEPS]

    on(setup, 1, run)


@pytest.mark.parametrize("setup", ["keras3-torch"])
def test_a_schedule_stays_within_an_epoch_that_starts_over(on, setup):
    def run():
        model = counting_model()
        schedule = hvd.callbacks.LearningRateScheduleCallback
        callbacks = [
            hvd.elastic.UpdateBatchStateCallback(hvd.elastic.KerasState(model, batch=3)),
            schedule(8.0, lambda epoch: epoch, staircase=False, steps_per_epoch=STEPS),
        ]
        model.fit(**arrays(0), shuffle=False, verbose=0, callbacks=callbacks)
        assert model.get_weights()[0].ravel().tolist() == [4, 5, 6, 7, 7, 7, 7, 7]

    on(setup, 1, run)


def test_unequal_epochs_lose_no_pending_pass_and_commit_together(on, setup):
    def run():
        model, elastic = counting_model(passes=2), hvd.elastic
        state = elastic.KerasState(model, batch=0)
        callbacks = [
            elastic.CommitStateCallback(state),
            elastic.UpdateBatchStateCallback(state),
            hvd.callbacks.MetricAverageCallback(),
        ]
        # Rank 0 leaves a pass behind after each epoch but the last.
        for starts in [(7, 4), (7, 5), (7, 7)]:
            model.fit(**arrays(starts[hvd.rank()]), shuffle=False, verbose=0, callbacks=callbacks)
        assert model.get_weights()[0].ravel().tolist() == [0, 0, 0, 0, 0.5, 1, 1, 3]

    on(setup, 2, run)


def test_a_sync_and_a_commit_keep_every_ranks_pending_passes(on, setup, tmp_path):
    def job(batches):
        from hvd.elastic import _journal

        _journal._taken.clear()
        model = counting_model(passes=3)

        def learn(state, index):
            model.train_on_batch(INPUTS[[2 * index + hvd.rank()]], TARGETS[:1])
            state.commit()

        state = hvd.elastic.KerasState(model)
        for index in batches:
            hvd.elastic.run(learn)(state, index)
        return model.get_weights()[0].ravel().tolist()

    def run():
        for variables in {}, {"HVD_COMMIT_DIR": str(tmp_path), "HVD_RESUME": "1"}:
            with mock.patch.dict(os.environ, variables):
                assert not variables or job([0, 1]) == [0] * STEPS
                assert job([2] if variables else [0, 1, 2]) == [0.5] * 6 + [0, 0]

    on(setup, 2, run)


@pytest.mark.parametrize("setup", ["keras3-torch"])
def test_a_file_from_the_end_of_a_resumed_epoch_serves_all_ranks(on, setup, tmp_path):
    def run():
        model, path = counting_model(passes=3), str(tmp_path / "model.weights.h5")
        resumed(model, [3], arrays(0), lambda state: arrays(0))
        if hvd.rank() == 0:
            model.save_weights(path)
        hvd.allreduce(0.0)
        model.load_weights(path)
        model.train_on_batch(INPUTS[:1], TARGETS[:1])
        assert model.get_weights()[0].ravel().tolist() == [2] + [1] * 7

    on(setup, 2, run)
