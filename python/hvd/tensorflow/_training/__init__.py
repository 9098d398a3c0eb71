"""Tapes and optimizers that reduce gradients."""

from hvd.tensorflow._training.accumulator import Accumulator
from hvd.tensorflow._training.optimizer import DistributedOptimizer
from hvd.tensorflow._training.tape import DistributedGradientTape, PartialDistributedGradientTape

__all__ = [
    "Accumulator",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "PartialDistributedGradientTape",
]
