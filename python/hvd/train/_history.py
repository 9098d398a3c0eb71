"""The learning curve, from which all of `fit`'s decisions follow.

Users' pickles name `EpochResult` here, and `torch.load` trusts classes by name, so it cannot move.
"""

import math
from typing import NamedTuple


class EpochResult(NamedTuple):
    """A point of the learning curve that `fit` returns.

    `validation_loss` and `smoothed_loss` are None if the epoch was not validated. `learning_rate`
    is that of the first parameter group as the epoch began.
    """

    epoch: int
    training_loss: float
    validation_loss: float | None
    smoothed_loss: float | None
    learning_rate: float | None


class History:
    """Every rank holds the same losses, bit for bit, and so comes to the same decisions."""

    def __init__(self) -> None:
        self.curve: list[EpochResult] = []
        self.smoothed: float | None = None  # the latest
        self.best: EpochResult | None = None
        self.stale = 0  # validations since the best

    def smooth(self, loss: float, weight: float) -> float:
        if self.smoothed is None or not math.isfinite(self.smoothed):
            return loss
        return weight * loss + (1 - weight) * self.smoothed

    def add(self, result: EpochResult) -> None:
        self.curve.append(result)
        if result.smoothed_loss is None:
            return
        self.smoothed = result.smoothed_loss
        if self.smoothed < self.lowest:
            self.best, self.stale = result, 0
        else:
            self.stale += 1

    @property
    def lowest(self) -> float:
        """The best smoothed loss."""
        loss = self.best and self.best.smoothed_loss
        return math.inf if loss is None else loss
