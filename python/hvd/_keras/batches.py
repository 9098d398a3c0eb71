"""Standing between `fit` and its data.

A model's `train_function` takes an iterator on TensorFlow, and a list of batches on torch.
"""

import hashlib
import itertools
import pickle
import sys
from collections.abc import Callable
from typing import Any

from hvd._keras.versions import keras_of


class _Interceptor:
    def __init__(self, model: Any, handler: Callable[[Any, Any], Any]) -> None:
        self.step, self._model, self._handler = model.train_function, model, handler

    def __call__(self, data: Any) -> Any:
        stop_intercepting(self._model)
        return self._handler(self.step, data)


def intercept(model: Any, handler: Callable[[Any, Any], Any]) -> None:
    """The model's next step, and no later one, is `handler(train_function, data)`."""
    stop_intercepting(model)
    model.train_function = _Interceptor(model, handler)


def stop_intercepting(model: Any) -> None:
    if isinstance(getattr(model, "train_function", None), _Interceptor):
        model.train_function = model.train_function.step


def per_execution(model: Any) -> int:
    """The batches that a call of `train_function` takes."""
    return int(getattr(model, "_steps_per_execution", None) or model.steps_per_execution or 1)


def is_sized(data: Any, steps: int | None) -> bool:
    """Whether the length of the data says what it holds. A stream's `steps` do not."""
    dataset = getattr(data, "_dataset", None)
    return bool(steps) and (dataset is None or dataset.cardinality() >= 0)


def discard(data: Any, count: int) -> None:
    for _ in itertools.islice(data, count):
        pass


def peek(model: Any, data: Any, count: int) -> tuple[bytes | None, Any]:
    """A digest of the next batch, and what to use for the next `count` instead of `data`."""
    if isinstance(data, list):
        keras = keras_of(model)
        leaves = [leaf for leaf in keras.tree.flatten(data[:1]) if leaf is not None]
        return _digest(list(map(keras.ops.convert_to_numpy, leaves))), data
    tf = sys.modules["tensorflow"]
    if not isinstance(data, tf.data.Iterator):  # one of tf.distribute's
        return None, data
    taken = list(itertools.islice(data, count))
    leaves = tf.nest.flatten(taken[:1], expand_composites=True)
    arrays = [leaf.numpy() for leaf in leaves if leaf is not None and leaf.dtype != tf.variant]
    # With the same signature, the step is not traced again.
    again = tf.data.Dataset.from_generator(lambda: taken, output_signature=data.element_spec)
    return _digest(arrays), iter(again)


def _digest(arrays: list[Any]) -> bytes:
    return hashlib.sha256(pickle.dumps(arrays, 5)).digest()
