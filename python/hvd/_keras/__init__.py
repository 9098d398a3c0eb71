"""What `hvd.keras` and `hvd.tensorflow.keras` share, for Keras 2 and Keras 3."""

from hvd._keras import batches, extras, loss_scaling, patches, records, values
from hvd._keras.broadcast import broadcast_model
from hvd._keras.elastic_state import KerasState
from hvd._keras.optimizer import DistributedOptimizer, by_name, distribute, distribute_in_place
from hvd._keras.progress import BatchIndex, Progress, Resumption
from hvd._keras.state import build, ids_of, misfit, optimizers_of, positions_in, without
from hvd._keras.uneven import UnevenEpoch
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
from hvd._keras.wrappers import (
    has_distributed_optimizer,
    pending_passes_in,
    wrapper_in,
    wrappers_in,
)

__all__ = [
    "BatchIndex",
    "DistributedOptimizer",
    "KerasState",
    "Progress",
    "Resumption",
    "UnevenEpoch",
    "VariablesState",
    "backend_of",
    "batches",
    "broadcast_model",
    "build",
    "by_name",
    "default_keras",
    "distribute",
    "distribute_in_place",
    "extras",
    "has_distributed_optimizer",
    "ids_of",
    "innermost",
    "is_keras_3",
    "is_optimizer",
    "keras_of",
    "loss_scaling",
    "misfit",
    "optimizers_of",
    "overrides_train_step",
    "patches",
    "pending_passes_in",
    "positions_in",
    "records",
    "values",
    "without",
    "wrapper_in",
    "wrappers_in",
]
