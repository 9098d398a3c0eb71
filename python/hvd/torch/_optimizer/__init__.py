"""The workings of DistributedOptimizer."""

from hvd.torch._optimizer.adasum import AdasumStepper
from hvd.torch._optimizer.options import (
    OPERATION,
    Options,
    bad_argument,
    checked_names,
    has_shards,
    steers_by_loss,
)
from hvd.torch._optimizer.pairing import Pairing
from hvd.torch._optimizer.reducers import (
    Reducers,
    around_join,
    drop_gradients,
    gradients_at_one_stage,
    has_peers,
)
from hvd.torch._optimizer.reduction import Reduction, wide_norm, zero_gradient
from hvd.torch._optimizer.state import broadcast_state, load_exactly
from hvd.torch._optimizer.taps import zero

__all__ = [
    "OPERATION",
    "AdasumStepper",
    "Options",
    "Pairing",
    "Reducers",
    "Reduction",
    "around_join",
    "bad_argument",
    "broadcast_state",
    "checked_names",
    "drop_gradients",
    "gradients_at_one_stage",
    "has_peers",
    "has_shards",
    "load_exactly",
    "steers_by_loss",
    "wide_norm",
    "zero",
    "zero_gradient",
]
