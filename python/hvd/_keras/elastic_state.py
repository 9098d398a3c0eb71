"""The elastic state of a Keras model and its optimizer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hvd._common import explain
from hvd._gradients import identity
from hvd._keras.state import build, state_of, variables_stepped_by
from hvd._keras.variables_state import VariablesState
from hvd._keras.versions import innermost, is_keras_3, keras_of


class KerasState(VariablesState):
    """An ObjectState with the weights of `model` and the variables of `optimizer`.

    That is by default the model's own. `backend` is accepted for Horovod's sake.
    """

    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
    ) -> None:
        if not getattr(model, "built", False):
            problem = "the model is not built. Call it once, or call model.build(input_shape)."
            raise ValueError(explain(type(self).__qualname__, problem))
        self.model = model
        self.backend = backend
        self._optimizer = optimizer
        super().__init__(**kwargs)

    @property
    def optimizer(self) -> Any:
        return self._optimizer or getattr(self.model, "optimizer", None)

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def _read(self) -> dict[str, Any]:
        weights, optimizer = self.model.weights, self.optimizer
        positions = {id(identity(weight)): index for index, weight in enumerate(weights)}
        stepped = variables_stepped_by(optimizer)
        return {
            "model": self._values_of(weights),
            "optimizer": self._values_of(state_of(optimizer)),
            "stepped": [positions.get(id(identity(variable))) for variable in stepped],
        }

    def _write(self, snapshot: dict[str, Any]) -> None:
        weights, optimizer, values = self.model.weights, self.optimizer, snapshot["optimizer"]
        self._assign("the model", weights, snapshot["model"])
        count = len(state_of(optimizer))
        if optimizer is not None and count < len(values):  # only its first step would build it
            stepped = [weights[index] for index in snapshot["stepped"] if index is not None]
            self._build(optimizer, stepped)
        elif count > len(values):  # the snapshot is from before its first step
            fresh = type(optimizer).from_config(optimizer.get_config())
            self._build(fresh, variables_stepped_by(optimizer))
            values = self._values_of(state_of(fresh))
        self._assign("the optimizer", state_of(optimizer), values)

    def _build(self, optimizer: Any, variables: list[Any]) -> None:
        if not is_keras_3(keras_of(self.model)):
            optimizer = innermost(optimizer)
        build(optimizer, variables or self.model.trainable_variables)

    def _values_of(self, variables: Sequence[Any]) -> list[Any]:
        keras = keras_of(self.model)
        if is_keras_3(keras):
            return [np.array(keras.ops.convert_to_numpy(variable)) for variable in variables]
        return list(map(np.array, keras.backend.batch_get_value(variables)))

    def _assign(self, what: str, variables: Sequence[Any], values: Sequence[Any]) -> None:
        self._check_shapes(what, variables, values)
        keras, pairs = keras_of(self.model), list(zip(variables, values, strict=True))
        if is_keras_3(keras):
            for variable, value in pairs:
                variable.assign(value)
        else:
            keras.backend.batch_set_value(pairs)
