"""The two kinds of learning-rate schedule, behind one interface."""

import math
import numbers
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from hvd import _collectives
from hvd._collectives import all_or_none
from hvd._common import explain

Function = Callable[[int, float | None], float]
Given = LRScheduler | ReduceLROnPlateau | Function | None


class Schedule:
    """A torch scheduler sets the optimizer's rates. A function gives a factor for one epoch."""

    def __init__(self, given: Given, every: str, optimizer: Optimizer) -> None:
        self._scheduler: Any = given if isinstance(given, LRScheduler | ReduceLROnPlateau) else None
        self._function: Any = None if self._scheduler else given
        self.needs_loss = isinstance(given, ReduceLROnPlateau)
        self.is_function = self._function is not None
        self._by_step = every == "step"
        if self.is_function and not callable(self._function):
            problem = (
                f"schedule is {given!r}. Pass a torch scheduler, or a function of (epoch, loss)."
            )
        elif every not in ("epoch", "step"):
            problem = f"schedule_every is {every!r}. Pass 'epoch' or 'step'."
        elif self._by_step and (self._scheduler is None or self.needs_loss):
            problem = "schedule_every='step' needs a torch scheduler that takes no loss."
        elif (
            self._scheduler and self._scheduler.optimizer.param_groups is not optimizer.param_groups
        ):
            problem = "the scheduler belongs to another optimizer. Build it on this one."
        else:
            return
        raise ValueError(explain("fit", problem))

    def factor(self, epoch: int, loss: float | None) -> float:
        """Rank 0's, in case the function depends on a clock or the like."""
        if not self.is_function:
            return 1.0
        with all_or_none("fit"):
            factor = self._function(epoch, loss)
            if not isinstance(factor, numbers.Real) or not math.isfinite(factor):
                problem = f"schedule returned {factor!r} for epoch {epoch}. Return a number."
                raise ValueError(explain("fit", problem))
        return _collectives.broadcast_object(float(factor), 0, "fit.factor")

    def after_step(self) -> None:
        if self._by_step:
            self._scheduler.step()

    def after_epoch(self, loss: float | None) -> None:
        if self.needs_loss:
            if loss is not None:
                self._scheduler.step(loss)
        elif self._scheduler and not self._by_step:
            self._scheduler.step()

    @property
    def kind(self) -> str | None:
        return self._scheduler and type(self._scheduler).__name__

    def state(self) -> Any:
        return self._scheduler and self._scheduler.state_dict()

    def restore(self, state: Any) -> None:
        if self._scheduler:
            self._scheduler.load_state_dict(state)
