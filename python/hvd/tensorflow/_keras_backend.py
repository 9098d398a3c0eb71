"""Keras on TensorFlow. torch's has the same interface."""

import json
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import tensorflow as tf

from hvd.tensorflow import _ops, functions
from hvd.tensorflow._training import Accumulator
from hvd.tensorflow.compression import Compression
from hvd.tensorflow.sync_batch_norm import SyncBatchNormalization

__all__ = [
    "LAYERS",
    "Accumulator",
    "CheckpointEntry",
    "Compression",
    "broadcast_variables",
    "collective",
    "global_variables",
    "is_v1_graph",
]

LAYERS = (SyncBatchNormalization,)  # ours, which a saved model may name


class CheckpointEntry(tf.train.experimental.PythonState):
    """Puts what `owner.save()` gives in a tf.train.Checkpoint. On torch nothing asks for one."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def serialize(self) -> str:
        return json.dumps(self._owner.save())

    def deserialize(self, string_value: bytes) -> None:
        self._owner.restore(json.loads(string_value))

    def _copy_trackable_to_cpu(self, object_map: Any) -> None:
        """An asynchronous checkpoint takes a copy now, and writes it later."""
        saved = self._owner.save()
        object_map.setdefault(self, CheckpointEntry(None))._owner = SimpleNamespace(save=saved.copy)


def collective(keras: Any, kind: str, value: Any, **arguments: Any) -> Any:
    """Run a collective of `hvd.tensorflow` on any value that Keras takes for a tensor."""
    return _evaluated(keras, getattr(_ops, kind)(value, **arguments))


def broadcast_variables(keras: Any, variables: Sequence[Any], root_rank: int) -> None:
    _evaluated(keras, functions.broadcast_variables(variables, root_rank))


def global_variables() -> list[Any] | None:
    """The variables of a v1 graph; None when there is no such graph."""
    return None if tf.executing_eagerly() else tf.compat.v1.global_variables()


def is_v1_graph() -> bool:
    return not tf.compat.v1.executing_eagerly_outside_functions()


def _evaluated(keras: Any, result: Any) -> Any:
    if tf.compat.v1.executing_eagerly_outside_functions():
        return result
    # Keras 2's session initialises its variables when asked for. Keras 3 has none.
    internals = sys.modules.get(f"{keras.__name__}.src.backend")
    return getattr(internals, "get_session", tf.compat.v1.get_default_session)().run(result)
