"""Loading into Keras 3 the optimizers that it cannot restore by itself.

It refuses the configuration, or drops the state, of one that Keras 2 saved, as in every file from
Horovod. And from any .h5 file, it builds the optimizer for the wrong variables.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hvd._common import explain

_KERAS_2_ARGUMENTS = ("decay", "is_legacy_optimizer", "jit_compile")


def load(keras: Any, filepath: Any, known: Mapping[str, Any]) -> Any:
    """`known` has the classes that the file may name, the built-in optimizers among them."""
    is_h5 = str(filepath).endswith((".h5", ".hdf5"))
    objects = {**keras.saving.get_custom_objects(), **known}
    readers = {
        name: _Reader(cls, is_h5)
        for name, cls in objects.items()
        if isinstance(cls, type) and issubclass(cls, keras.optimizers.Optimizer)
    }
    objects |= readers | {name.lower(): reader for name, reader in readers.items()}
    with keras.saving.custom_object_scope(objects):
        model = keras.models.load_model(filepath, custom_objects=objects)
    for reader in readers.values():
        reader.finish(model)
    if getattr(model, "steps_per_execution", 1) is None:  # Keras 2's default
        model.steps_per_execution = 1
    return model


class _Reader:
    """Stands for an optimizer's class, and replaces the methods that Keras calls while it loads."""

    def __init__(self, cls: Any, is_h5: bool) -> None:
        self._cls, self._is_h5 = cls, is_h5
        self._optimizer: Any = None
        self._is_legacy = False
        self._values: list[Any] = []

    def from_config(self, config: dict[str, Any]) -> Any:
        self._is_legacy = "decay" in config
        if config.get("decay"):
            _warn(f"Keras 3 has no decay={config['decay']}. Use InverseTimeDecay as the rate.")
        kept = {name: value for name, value in config.items() if name not in _KERAS_2_ARGUMENTS}
        self._optimizer = self._cls.from_config(kept)
        if self._is_h5:
            self._optimizer.build = lambda variables: None
            self._optimizer.set_weights = lambda stored: self._values.extend(map(np.array, stored))
        else:
            self._optimizer.load_own_variables = lambda store: self._restore(
                [np.array(store[str(index)]) for index in range(len(store.keys()))]
            )
        return self._optimizer

    def finish(self, model: Any) -> None:
        if self._optimizer is None:
            return
        for name in ("build", "set_weights", "load_own_variables"):
            vars(self._optimizer).pop(name, None)
        if self._values:
            self._optimizer.build(model.trainable_variables)
            self._restore(self._values)

    def _restore(self, values: Sequence[Any]) -> None:
        optimizer = self._optimizer
        variables = list(optimizer.variables)
        if self._is_legacy:
            variables = [optimizer._iterations, *_slots_by_kind(optimizer)]
        elif len(values) != len(variables):  # in Keras 2 the rate is no part of the state
            variables = [v for v in variables if v is not optimizer._learning_rate]
        if len(variables) == 1:  # Keras 2's SGD has slots even when it has no momentum
            values = values[:1]
        if [tuple(value.shape) for value in values] != [tuple(v.shape) for v in variables]:
            _warn(f"the file has no state that suits {self._cls.__name__}, which starts afresh.")
            return
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


def _slots_by_kind(optimizer: Any) -> list[Any]:
    """In the order of a legacy optimizer: all first moments, say, and then all second moments."""
    own = {id(variable) for variable in optimizer.variables}
    lists = [value for name, value in vars(optimizer).items() if name != "_variables"]
    return [slot for kind in lists if isinstance(kind, list) for slot in kind if id(slot) in own]


def _warn(problem: str) -> None:
    warnings.warn(explain("load_model", problem), stacklevel=2)
