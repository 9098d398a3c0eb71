"""The workings of DistributedOptimizer."""

from hvd.torch._optimizer.adasum import AdasumStepper
from hvd.torch._optimizer.gradient import zero_gradient
from hvd.torch._optimizer.options import (
    OPERATION,
    Options,
    bad_argument,
    checked_names,
    has_shards,
    steers_by_loss,
)
from hvd.torch._optimizer.pairing import Pairing
from hvd.torch._optimizer.reducer import Reducer, after_join, has_peers
from hvd.torch._optimizer.state import broadcast_state, load_exactly

__all__ = [
    "OPERATION",
    "AdasumStepper",
    "Options",
    "Pairing",
    "Reducer",
    "after_join",
    "bad_argument",
    "broadcast_state",
    "checked_names",
    "has_peers",
    "has_shards",
    "load_exactly",
    "steers_by_loss",
    "zero_gradient",
]
