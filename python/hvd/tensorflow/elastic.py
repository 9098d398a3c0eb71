"""Elastic training with TensorFlow."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from hvd._common import explain
from hvd._keras import KerasState as TensorFlowKerasState
from hvd._keras import VariablesState
from hvd.elastic import ObjectState, State, run

__all__ = ["ObjectState", "State", "TensorFlowKerasState", "TensorFlowState", "run"]


class TensorFlowState(VariablesState):
    """An ObjectState with the values of `variables`, by default a v1 graph's global ones.

    In a v1 graph it uses `session`, or else the default one, and adds no op.
    """

    def __init__(
        self, variables: Iterable[Any] | None = None, session: Any = None, **kwargs: Any
    ) -> None:
        self.variables = list(tf.compat.v1.global_variables() if variables is None else variables)
        self.session = session
        super().__init__(**kwargs)

    def _read(self) -> list[Any]:
        session = self._session()
        values = session.run(self.variables) if session else [v.numpy() for v in self.variables]
        return list(map(np.array, values))

    def _write(self, snapshot: list[Any]) -> None:
        self._check_shapes("the state", self.variables, snapshot)
        pairs = list(zip(self.variables, snapshot, strict=True))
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
