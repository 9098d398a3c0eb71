"""`DistributedOptimizer`, for v1 and Keras optimizers alike."""

from typing import Any

import tensorflow as tf

from hvd._common import ops
from hvd._gradients import ReductionPlan
from hvd._keras import distribute, is_optimizer
from hvd._process_set import ProcessSet, global_process_set
from hvd.tensorflow._training.v1_optimizer import AdasumOptimizer, GradientOptimizer
from hvd.tensorflow.compression import Compression


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = ops.Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Wrap a v1 or Keras optimizer so that it steps on gradients reduced over the ranks.

    - With `backward_passes_per_step=k`, gradients are summed locally, and every k-th call reduces
      and applies them, divided by k if `average_aggregated_gradients`. `iterations` and
      `global_step` count every call. `IndexedSlices` then need `sparse_as_dense`, and a v1
      optimizer needs a graph.
    - A Keras optimizer takes `Average` or `Sum` as `op`, and a v1 optimizer any. With `Adasum` it
      steps on local gradients, and then combines the changes that the ranks have made.
    - The other arguments are those of `DistributedGradientTape`.

    The result's `register_local_var(variable)` leaves a variable's gradient unreduced. All ranks
    apply gradients together, except that one alone may hand a v1 or Keras 2 optimizer zeros before
    training, to create its slots. `hvd.keras.DistributedOptimizer` says more of Keras optimizers.
    """
    plan = ReductionPlan.of("DistributedOptimizer", locals())
    if is_optimizer(optimizer):
        return distribute(optimizer, plan)
    if not isinstance(optimizer, tf.compat.v1.train.Optimizer):
        raise plan.bad_argument(
            f"got a {type(optimizer).__qualname__}. Pass a Keras or tf.compat.v1.train optimizer."
        )
    if isinstance(optimizer, AdasumOptimizer | GradientOptimizer):
        optimizer = optimizer._optimizer
    wrapper = AdasumOptimizer if plan.op == ops.Adasum else GradientOptimizer
    return wrapper(optimizer, name, use_locking, plan)
