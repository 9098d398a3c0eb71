"""Stand-ins for modules that only the ranks import. Each becomes its module on arrival there.

A process can have only one default Keras and one backend, and TensorFlow is slow to import.
"""

import importlib
import os
import traceback

from hvd import init, rank, shutdown


class _OnArrival:
    def __init__(self, load, *args):
        self._recipe = load, args

    def __reduce__(self):
        return self._recipe


def default_keras():
    return importlib.import_module("tf_keras" if "TF_USE_LEGACY_KERAS" in os.environ else "keras")


tf = _OnArrival(importlib.import_module, "tensorflow")
hvd = _OnArrival(importlib.import_module, "horovod.tensorflow")
hvd_keras = _OnArrival(importlib.import_module, "horovod.keras")
oracle = _OnArrival(importlib.import_module, "tests.tensorflow.oracle")
keras = _OnArrival(default_keras)


def in_a_job_of(size, function):
    """The outcome of `function` in a fresh job of the first `size` ranks; None on the others.

    A failure is returned, not raised, so that the processes can serve the next test.
    """
    takes_part = rank() < size
    shutdown()
    if not takes_part:
        return None
    init(range(size))
    try:
        return None, function()
    except BaseException:
        return traceback.format_exc(), None
    finally:
        shutdown()
