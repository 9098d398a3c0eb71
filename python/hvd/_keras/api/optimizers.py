"""The two optimizers of `horovod.keras`, whose arguments come in orders of their own."""

from typing import Any

from hvd._common import ops
from hvd._compression import Compression
from hvd._gradients import ReductionPlan
from hvd._keras import distribute
from hvd._process_set import ProcessSet, global_process_set


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = ops.Average,
    num_groups: int = 0,
    groups: Any = None,
    *,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Return an optimizer like `optimizer`, with its state, that steps on reduced gradients.

    - `op` is `Average` or `Sum`.
    - With `backward_passes_per_step=k`, gradients are summed locally, and every k-th call reduces
      and applies them, divided by k if `average_aggregated_gradients`. `iterations` counts every
      call. On TensorFlow, embeddings then need `sparse_as_dense`.
    - `name` is ignored. The other arguments are those of `hvd.tensorflow.DistributedGradientTape`.

    The result has two further methods. `register_local_var(variable)` leaves a variable's gradient
    unreduced, and `drop_pending_passes()` forgets the gradients summed since the last step. With
    both local and shared variables, `global_clipnorm` raises `ValueError`, since each rank would
    have its own norm.
    """
    return distribute(optimizer, ReductionPlan.of("DistributedOptimizer", locals()))


def PartialDistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = ops.Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """A `DistributedOptimizer` that leaves the gradients of `local_layers` unreduced."""
    return distribute(optimizer, ReductionPlan.of("PartialDistributedOptimizer", locals()))
