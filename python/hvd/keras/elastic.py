"""Elastic training with Keras."""

from hvd._keras import KerasState
from hvd._keras.api import CommitStateCallback, UpdateBatchStateCallback, UpdateEpochStateCallback
from hvd.elastic import ObjectState, State, run

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "ObjectState",
    "State",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]
