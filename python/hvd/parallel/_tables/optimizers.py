"""Update rules for the rows of a table, by TensorFlow's formulas. Other rows never change."""

from dataclasses import dataclass, fields

import torch

from hvd._common import explain
from hvd.parallel._base import check_rate


@dataclass(frozen=True)
class TableOptimizer:
    learning_rate: float

    def __post_init__(self) -> None:
        for field in fields(self):
            check_rate(type(self).__name__, field.name, getattr(self, field.name))

    def _slots(self) -> dict[str, float]:
        """The name and first value of each matrix that is kept beside the weights."""
        return {}

    def _change(self, grad: torch.Tensor, rate: float, *slots: torch.Tensor) -> torch.Tensor:
        """Advance the `slots` of some rows in place, and return what to take from their weights."""
        raise NotImplementedError


@dataclass(frozen=True)
class SGD(TableOptimizer):
    """A table's optimizer: `w -= learning_rate * g`."""

    def _change(self, grad: torch.Tensor, rate: float, *slots: torch.Tensor) -> torch.Tensor:
        return grad * rate


@dataclass(frozen=True)
class Adagrad(TableOptimizer):
    """A table's optimizer, by TensorFlow's formula.

    The accumulators start at `initial_accumulator`, which cannot be 0:

        accumulators += g * g
        w -= learning_rate * g / sqrt(accumulators)
    """

    initial_accumulator: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.initial_accumulator:
            problem = "initial_accumulator is 0, so a gradient of 0 would give NaN. Pass more."
            raise ValueError(explain("Adagrad", problem))

    def _slots(self) -> dict[str, float]:
        return {"accumulators": self.initial_accumulator}

    def _change(self, grad: torch.Tensor, rate: float, *slots: torch.Tensor) -> torch.Tensor:
        (accumulators,) = slots
        return accumulators.add_(grad.square()).rsqrt().mul_(grad).mul_(rate)


@dataclass(frozen=True)
class RMSProp(TableOptimizer):
    """A table's optimizer, by TensorFlow's formula.

    Unlike torch's, it has epsilon inside the root and the learning rate inside the momentum:

        ms = rho * ms + (1 - rho) * g * g
        mom = momentum * mom + learning_rate * g / sqrt(ms + epsilon)
        w -= mom
    """

    rho: float = 0.9
    momentum: float = 0.0
    epsilon: float = 1e-10
    initial_ms: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rho > 1:
            raise ValueError(explain("RMSProp", f"rho is {self.rho}. Pass 0 to 1."))

    def _slots(self) -> dict[str, float]:
        return {"ms": self.initial_ms, "mom": 0.0}

    def _change(self, grad: torch.Tensor, rate: float, *slots: torch.Tensor) -> torch.Tensor:
        ms, mom = slots
        ms.mul_(self.rho).add_(grad.square().mul_(1 - self.rho))
        return mom.mul_(self.momentum).add_((ms + self.epsilon).rsqrt_().mul_(rate).mul_(grad))
