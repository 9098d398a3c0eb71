"""The jobs that tests of TensorFlow and Keras share."""

import sys
from importlib.metadata import version

import cloudpickle
import pytest

from tests.harness import remote
from tests.harness.job import Job, close_all

MOST_RANKS = 3

# With one thread in the executor, a kernel that blocked would hang the job.
TENSORFLOW = {
    "KERAS_BACKEND": "tensorflow",
    "TF_NUM_INTEROP_THREADS": "1",
    "TF_NUM_INTRAOP_THREADS": "1",
    "TF_CPP_MIN_LOG_LEVEL": "2",
}
SETUPS = {
    "tensorflow": TENSORFLOW,
    "keras3": TENSORFLOW,
    "keras3-torch": {"KERAS_BACKEND": "torch"},
    "keras2": {"TF_USE_LEGACY_KERAS": "1", "TF_CPP_MIN_LOG_LEVEL": "2"},
}


@pytest.fixture(params=["keras3", "keras3-torch", "keras2"])
def setup(request):
    """Each Keras in turn."""
    return request.param


@pytest.fixture(params=["eager", "function", "v1"])
def mode(request):
    """Each way to run TensorFlow in turn, for `oracle.evaluate`."""
    return request.param


@pytest.fixture(scope="session")
def on():
    """`on(setup, size, function)` is like `on_ranks`, in processes that have that Keras."""
    jobs = {}
    has_keras_3 = not version("keras").startswith("2.")

    def run(setup, size, function):
        if setup.startswith("keras3") and not has_keras_3:
            pytest.skip("this TensorFlow comes with Keras 2")
        env = SETUPS[setup] if has_keras_3 else TENSORFLOW
        if id(env) not in jobs:
            jobs[id(env)] = Job(MOST_RANKS)
        cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
        try:
            call = remote.in_a_job_of, (size, function), [env] * MOST_RANKS
            failures, results = zip(*jobs[id(env)].call(*call, timeout=180)[:size], strict=True)
        except BaseException:
            jobs.pop(id(env)).kill()
            raise
        report = [f"rank {rank}: {failure}" for rank, failure in enumerate(failures) if failure]
        if report:
            pytest.fail("\n".join(report), pytrace=False)
        return list(results)

    yield run
    close_all(jobs.values())
