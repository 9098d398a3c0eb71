"""The public Keras API. Importing it binds the default Keras and its backend."""

from hvd._keras.api.callbacks import BestModelCheckpoint, BroadcastGlobalVariablesCallback
from hvd._keras.api.collectives import (
    Compression,
    allgather,
    allreduce,
    broadcast,
    broadcast_global_variables,
    reducescatter,
)
from hvd._keras.api.elastic import (
    CommitStateCallback,
    UpdateBatchStateCallback,
    UpdateEpochStateCallback,
)
from hvd._keras.api.loading import load_model
from hvd._keras.api.metrics import MetricAverageCallback
from hvd._keras.api.optimizers import DistributedOptimizer, PartialDistributedOptimizer
from hvd._keras.api.schedules import LearningRateScheduleCallback, LearningRateWarmupCallback

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "CommitStateCallback",
    "Compression",
    "DistributedOptimizer",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
    "PartialDistributedOptimizer",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "allgather",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "load_model",
    "reducescatter",
]
