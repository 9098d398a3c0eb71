"""Elastic training with TensorFlow."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from hvd._common import explain
from hvd._keras import KerasState as TensorFlowKerasState
from hvd._keras import VariablesState, extras
from hvd.elastic import ObjectState, State, run

__all__ = ["ObjectState", "State", "TensorFlowKerasState", "TensorFlowState", "run"]


class TensorFlowState(VariablesState):
    """An `ObjectState` that also holds `variables`, by default a v1 graph's global ones.

    In a v1 graph it reads and writes them in `session`, or else in the default one, and adds no op.
    """

    def __init__(
        self, variables: Iterable[Any] | None = None, session: Any = None, **kwargs: Any
    ) -> None:
        self.variables = list(tf.compat.v1.global_variables() if variables is None else variables)
        self.session = session
        super().__init__(**kwargs)

    def _read(self) -> list[Any]:
        session = self._session()
        return list(map(np.array, session.run(self.variables))) if session else self._values()

    def _shared_values(self) -> list[Any]:
        pairs = zip(self.variables, self._read(), strict=True)
        return [value for variable, value in pairs if getattr(variable, "trainable", False)]

    def _values(self) -> list[Any]:
        lookups = map(extras.lookup_of, self.variables)
        return [
            np.array(variable.numpy()) if lookup is None else extras.read(lookup)
            for variable, lookup in zip(self.variables, lookups, strict=True)
        ]

    def _write(self, snapshot: list[Any]) -> None:
        self._check_count("the state", "variables", self.variables, snapshot)
        pairs = []
        for variable, value in zip(self.variables, snapshot, strict=True):
            if (lookup := extras.lookup_of(variable)) is not None:
                extras.write(lookup, [lookup], [value])
            else:
                self._check_shapes("the state", [variable], [value])
                pairs.append((variable, value))
        if session := self._session():
            feeds = {variable.initializer.inputs[1]: value for variable, value in pairs}
            session.run([variable.initializer for variable in self.variables], feeds)
        else:
            for variable, value in pairs:
                variable.assign(value)

    def _session(self) -> Any:
        """None in eager execution."""
        session = self.session or tf.compat.v1.get_default_session()
        if session is None and not tf.executing_eagerly():
            problem = "there is no session to read the graph's variables in. Pass session."
            raise ValueError(explain("TensorFlowState", problem))
        return session
