"""The elastic states and callbacks. A new state that finds a commit stands for a restart."""

import os

import numpy as np
import pytest

import hvd as thin
from tests.harness.remote import hvd, hvd_keras, keras, oracle, tf

INPUTS = np.linspace(-1, 1, 24, dtype="float32").reshape(12, 2)


def as_new_job(folder):
    """Call before building a state: it is then the script's first, with its commits in `folder`."""
    from hvd.elastic import _journal

    _journal._taken.clear()
    os.environ["HVD_RESUME"] = "1"  # the jobs start from different lines
    os.environ["HVD_COMMIT_DIR"] = str(folder)


def forget_folder():
    del os.environ["HVD_COMMIT_DIR"], os.environ["HVD_RESUME"]


def compiled_model(seed, optimizer):
    keras.utils.set_random_seed(seed)
    layers = [keras.Input((2,)), keras.layers.Dense(3), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.layers[0].trainable = False
    model.compile(hvd_keras.DistributedOptimizer(optimizer), "mse")
    return model


def fit(model, **options):
    inputs = INPUTS + hvd_keras.rank()
    return model.fit(inputs, inputs[:, :1] ** 2, batch_size=2, shuffle=False, verbose=0, **options)


def weights_of(model):
    return np.concatenate([weight.ravel() for weight in model.get_weights()]).tolist()


@pytest.mark.parametrize("kind", ["Adam", "scaled", "legacy"])
def test_a_resumed_fit_matches_an_unbroken_one(on, setup, kind, tmp_path):
    if kind == "legacy" and setup != "keras2":
        pytest.skip("only Keras 2 has legacy optimizers")

    def job(seed, epochs, folder):
        as_new_job(tmp_path / folder)
        optimizer = (keras.optimizers.legacy if kind == "legacy" else keras.optimizers).Adam(0.1)
        if kind == "scaled":
            optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer)
        model, elastic, resets = compiled_model(seed, optimizer), hvd_keras.elastic, []
        state = elastic.KerasState(model, epoch=0)
        state.register_reset_callbacks([lambda: resets.append(state.epoch)])
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda _, rate: float(rate) / 2),
            elastic.UpdateEpochStateCallback(state),
            elastic.CommitStateCallback(state, batches_per_commit=100),
        ]
        elastic.run(lambda state: fit(model, epochs=epochs - state.epoch, callbacks=callbacks))(
            state
        )
        return weights_of(model), state.epoch, resets

    def run():
        rank = hvd_keras.rank()
        unbroken = job(rank, 2, "unbroken")
        job(rank, 1, "broken")
        resumed = job(rank + 5, 2, "broken")
        forget_folder()
        return unbroken, resumed

    results = on(setup, 2, run)
    weights = results[0][0][0]
    assert results == [((weights, 2, []), (weights, 2, [1]))] * 2


def test_restoring_undoes_an_optimizers_first_steps(on, setup):
    def run():
        model = compiled_model(0, keras.optimizers.Adagrad(0.1))
        state, seen = hvd_keras.elastic.KerasState(model), []
        for _ in range(2):
            fit(model)
            seen.append(weights_of(model))
            state.restore()
        assert seen[0] == seen[1] != weights_of(model)
        with pytest.raises(ValueError, match="not built"):
            hvd_keras.elastic.KerasState(keras.Sequential([keras.layers.Dense(1)]))

    on(setup, 1, run)


def test_the_callbacks_count_on_from_a_batch_that_the_script_has_set(on, setup):
    def run():
        model, elastic, commits = compiled_model(0, keras.optimizers.SGD()), hvd_keras.elastic, []
        state = elastic.KerasState(model, epoch=3, batch=2)
        state.commit = lambda: commits.append((state.epoch, state.batch))
        callbacks = [
            elastic.UpdateEpochStateCallback(state),
            elastic.UpdateBatchStateCallback(state),
            elastic.CommitStateCallback(state, batches_per_commit=3),
        ]
        fit(model, initial_epoch=3, epochs=5, callbacks=callbacks)
        return commits, int(model.optimizer.iterations.numpy())

    assert on(setup, 1, run) == [([(3, 5), (3, 8), (4, 0), (4, 2), (4, 5), (5, 0)], 6 + 6)]


@pytest.mark.parametrize("is_graph", [False, True], ids=["eager", "v1"])
def test_variables_are_synced_and_resumed(on, is_graph, tmp_path):
    def job(start):
        as_new_job(tmp_path)
        variable = tf.Variable([start, 2.0])
        if is_graph:
            step, session = variable.assign_add([1.0, 1.0]), tf.compat.v1.Session()
            session.run(variable.initializer)
            session.graph.finalize()
            state, advance = hvd.elastic.TensorFlowState(session=session), lambda: session.run(step)
        else:
            state = hvd.elastic.TensorFlowState([variable])
            advance = lambda: variable.assign_add([1.0, 1.0]).numpy()  # noqa: E731

        @hvd.elastic.run
        def train(state):
            committed = advance().tolist()
            state.commit()
            advance()
            return committed

        return train(state)

    def run():
        seen = []
        for start in (float(hvd.rank()), 50.0):
            with tf.Graph().as_default() if is_graph else tf.name_scope("eager"):
                seen.append(job(start))
        forget_folder()
        return seen

    assert on("tensorflow", 2, run) == [[[1, 3], [2, 4]]] * 2


@pytest.mark.parametrize("is_thin", [False, True], ids=["tensorflow", "thin"])
def test_only_a_collectives_failure_is_tried_again(on, is_thin):
    def run():
        calls = []

        @(thin if is_thin else hvd).elastic.run
        def train(state):
            calls.append(state.step)
            state.step += 1
            text = "a rank has left [HorovodAllreduce]" if len(calls) == 1 else "a bad file"
            raise tf.errors.UnknownError(None, None, text)

        with pytest.raises(tf.errors.UnknownError, match="a bad file"):
            train(hvd.elastic.TensorFlowState([], step=0))
        return calls

    assert on("tensorflow", 1, run) == [[0, 0]]


def test_tensorflow_still_passes_on_the_marker_by_which_run_knows_a_lost_rank(on, mode):
    def run():
        @thin.elastic.run
        def train(state):
            if hvd.rank() == 0:  # the other leaves
                oracle.evaluate(mode, lambda: hvd.allreduce(1))

        try:
            train(thin.elastic.ObjectState())
        except thin.HorovodInternalError as error:
            return type(error.__cause__).__name__

    assert on("tensorflow", 2, run) == ["UnknownError", None]
