"""Graphs that were traced for one job go on in the next."""

import importlib.util

import numpy as np
import pytest

from tests.elastic.resizing import of_kind, run_job

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="no TensorFlow")


def test_a_fit_equals_that_of_one_process(horovodrun):
    events, _ = run_job(horovodrun, 1, "keras_in_place.py", env={"KERAS_BACKEND": "tensorflow"})
    starts = [(event["step"], event["size"]) for event in of_kind(events, "start", rank=0)]
    assert starts == [(0, 1), (1, 2), (3, 1)]
    assert len({event["pid"] for event in events}) == 2

    (end,) = of_kind(events, "end")
    inputs, weights, velocity = np.array(end["inputs"]), np.zeros(2), 0
    for pair in np.tile(inputs, (4, 1)).reshape(-1, 2, 4, 2):
        gradient = sum(2 * batch.T @ (batch @ weights - batch[:, 0] ** 2) / 4 for batch in pair)
        velocity = 0.5 * velocity - 0.1 * gradient
        weights += velocity
    assert end["weights"] == pytest.approx(weights, abs=1e-6)
    for event in of_kind(events, "tape"):
        assert event["gradient"] == pytest.approx(inputs.mean(0), abs=1e-6)


def test_a_newcomer_whose_session_runs_a_collective_has_all_restart(horovodrun):
    script = """
        import resizing
        import tensorflow.compat.v1 as tf
        import horovod.tensorflow as hvd
        from events import log

        tf.disable_eager_execution()
        hvd.init()
        count = tf.Variable(0.0)
        total = hvd.allreduce(tf.constant(1.0), op=hvd.Sum)
        step, session = count.assign_add(total), tf.Session()
        session.run(count.initializer)
        session.run(total)

        @hvd.elastic.run
        def train(state):
            log("step", count=float(session.run(step)))
            resizing.resize(state, 2)

        train(hvd.elastic.TensorFlowState(session=session))
    """
    events, errors = run_job(horovodrun, 1, script=script)
    assert [event["count"] for event in events] == [1, 3, 3]
    assert len({event["pid"] for event in events}) == 3
    assert errors.count("makes a collective call before elastic.run") == 1
