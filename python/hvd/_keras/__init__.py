"""What `hvd.keras` and `hvd.tensorflow.keras` share, for Keras 2 and Keras 3."""

from hvd._keras import loss_scaling, patches, records
from hvd._keras.elastic_state import KerasState
from hvd._keras.optimizer import DistributedOptimizer, by_name, distribute, distribute_in_place
from hvd._keras.state import broadcast_model, optimizers_of
from hvd._keras.variables_state import VariablesState
from hvd._keras.versions import (
    backend_of,
    default_keras,
    innermost,
    is_keras_3,
    is_optimizer,
    keras_of,
    overrides_train_step,
)
from hvd._keras.wrappers import has_distributed_optimizer, is_distributed

__all__ = [
    "DistributedOptimizer",
    "KerasState",
    "VariablesState",
    "backend_of",
    "broadcast_model",
    "by_name",
    "default_keras",
    "distribute",
    "distribute_in_place",
    "has_distributed_optimizer",
    "innermost",
    "is_distributed",
    "is_keras_3",
    "is_optimizer",
    "keras_of",
    "loss_scaling",
    "optimizers_of",
    "overrides_train_step",
    "patches",
    "records",
]
