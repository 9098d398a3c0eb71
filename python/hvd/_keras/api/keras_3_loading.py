"""Loading into Keras 3 the optimizers that it cannot restore by itself.

It refuses the configuration, or drops the state, of one that Keras 2 saved, as in every file from
Horovod. And from any .h5 file, it builds the optimizer for the wrong variables.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hvd._keras import misfit
from hvd._keras.api.keras_2_optimizers import with_decay

_KERAS_2_ARGUMENTS = ("decay", "is_legacy_optimizer", "jit_compile")


def load(keras: Any, filepath: Any, known: Mapping[str, Any]) -> Any:
    """`known` has the classes that the file may name, the built-in optimizers among them."""
    is_h5 = str(filepath).endswith((".h5", ".hdf5"))
    objects = {**keras.saving.get_custom_objects(), **known}
    readers = {
        name: _Reader(keras, cls, is_h5)
        for name, cls in objects.items()
        if isinstance(cls, type) and issubclass(cls, keras.optimizers.Optimizer)
    }
    objects |= readers | {name.lower(): reader for name, reader in readers.items()}
    with keras.saving.custom_object_scope(objects):
        model = keras.models.load_model(filepath, custom_objects=objects)
    loads = [load for reader in readers.values() for load in reader.loads]
    for load in loads:  # first, since a LossScaleOptimizer builds the one inside it
        load.release()
    for load in loads:
        load.finish(model)
    if getattr(model, "steps_per_execution", 1) is None:  # Keras 2's default
        model.steps_per_execution = 1
    return model


class _Reader:
    """Stands for an optimizer's class."""

    def __init__(self, keras: Any, cls: Any, is_h5: bool) -> None:
        self._keras, self._cls, self._is_h5 = keras, cls, is_h5
        self.loads: list[_Load] = []

    def from_config(self, config: dict[str, Any]) -> Any:
        kept = {name: value for name, value in config.items() if name not in _KERAS_2_ARGUMENTS}
        rate = kept.get("learning_rate")
        if isinstance(rate, dict) and rate.get("config", {}).get("name", "") is None:
            del rate["config"]["name"]  # Keras 2's schedules need none
        if config.get("decay"):
            cls, kept["decay"] = with_decay(self._keras, self._cls), config["decay"]
        else:
            cls = self._cls
        optimizer = cls.from_config(kept)
        self.loads.append(_Load(optimizer, config, self._is_h5))
        return optimizer


class _Load:
    """Replaces the methods of one optimizer that Keras calls while it loads."""

    def __init__(self, optimizer: Any, config: dict[str, Any], is_h5: bool) -> None:
        self._optimizer = optimizer
        is_from_keras_2 = "loss_scale_factor" not in config
        self._is_legacy = is_from_keras_2 and "decay" in config
        # Keras 2's SGD ends with momenta even when it has no momentum.
        self._has_idle_slots = is_from_keras_2 and getattr(optimizer, "momentum", 1) == 0
        self._values: list[Any] = []
        if is_h5:
            optimizer.build = lambda variables: None
            optimizer.set_weights = lambda stored: self._values.extend(map(np.array, stored))
        else:
            optimizer.load_own_variables = lambda store: self._restore(
                [np.array(store[str(index)]) for index in range(len(store.keys()))]
            )

    def release(self) -> None:
        for name in ("build", "set_weights", "load_own_variables"):
            vars(self._optimizer).pop(name, None)

    def finish(self, model: Any) -> None:
        if self._values:
            self._optimizer.build(model.trainable_variables)
        self._restore(self._values)

    def _restore(self, values: Sequence[Any]) -> None:
        optimizer = self._optimizer
        if not values:  # as in Horovod's .keras file of a legacy optimizer
            return
        if self._has_idle_slots:
            rates = hasattr(optimizer._learning_rate, "assign")
            values = values[: len(optimizer.variables) - rates]
        layouts = self._layouts(len(values))
        shapes = [value.shape for value in values]
        variables = next((v for v in layouts if [tuple(w.shape) for w in v] == shapes), None)
        if variables is None:
            raise misfit(optimizer, len(values))
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
        product = getattr(optimizer, "_u_product", None)
        if product is not None and not any(variable is product for variable in variables):
            # Nadam's product of its momenta so far, which Keras 2 does not save.
            steps = np.arange(1, int(values[0]) + 1)
            product.assign(np.prod(optimizer.beta_1 * (1 - 0.5 * 0.96**steps)))

    def _layouts(self, count: int) -> list[list[Any]]:
        """The variables that a file may hold, in its order."""
        optimizer = self._optimizer
        product = getattr(optimizer, "_u_product", None)
        if self._is_legacy and type(optimizer).__name__ != "Ftrl":  # whose slots go by weight
            counters = [optimizer._iterations, *([] if product is None else [product])]
            return [[*counters, *_slots_by_kind(optimizer)], [optimizer._iterations]]
        own = list(optimizer.variables)
        # Adafactor has scalars in place of the factors that a vector lacks.
        fillers = [
            v for name in ("_r", "_c") for v in getattr(optimizer, name, ()) if _is_scalar(v)
        ]
        absent = set(map(id, [optimizer._learning_rate, product, *fillers]))
        keras_2 = [variable for variable in own if id(variable) not in absent]
        before_any_step = list(itertools.takewhile(_is_scalar, own))
        return [own, keras_2, before_any_step[:count]]


def _is_scalar(variable: Any) -> bool:
    return variable is not None and len(variable.shape) == 0


def _slots_by_kind(optimizer: Any) -> list[Any]:
    """In the order of a legacy optimizer: all first moments, say, and then all second moments."""
    own = {id(variable) for variable in optimizer.variables}
    lists = [value for name, value in vars(optimizer).items() if name != "_variables"]
    return [slot for kind in lists if isinstance(kind, list) for slot in kind if id(slot) in own]
