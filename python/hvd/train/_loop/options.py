"""The arguments of `fit` that are numbers, on which all ranks must agree."""

import math
from dataclasses import dataclass
from numbers import Real

from hvd._common import explain
from hvd.parallel._base import check_rate, whole_number


@dataclass(frozen=True)
class FitOptions:
    epochs: int | None
    max_steps: int | None
    validate_every: int
    smoothing: float
    patience: int | None
    keep_best: bool
    average_from: int | None
    accumulate: int
    save_every_steps: int | None
    save_every_minutes: float | None
    keep_last: int | None

    def __post_init__(self) -> None:
        if self.epochs is None and self.max_steps is None:
            problem = "epochs and max_steps are both None. Pass one of them, or both."
            raise TypeError(explain("fit", problem))
        for name in "validate_every", "accumulate":
            whole_number("fit", name, getattr(self, name))
        for name in "epochs", "max_steps", "average_from":
            if getattr(self, name) is not None:
                whole_number("fit", name, getattr(self, name), least=0)
        for name in "patience", "save_every_steps", "keep_last":
            if getattr(self, name) is not None:
                whole_number("fit", name, getattr(self, name))
        check_rate("fit", "smoothing", self.smoothing)
        if not 0 < self.smoothing <= 1:
            problem = f"smoothing is {self.smoothing}. Pass the newest loss's weight, in (0, 1]."
            raise ValueError(explain("fit", problem))
        minutes: object = self.save_every_minutes
        if minutes is not None and not _is_positive(minutes):
            problem = f"save_every_minutes is {minutes!r}. Pass a number above 0, or None."
            raise ValueError(explain("fit", problem))

    def require_no_saving(self) -> None:
        for name in "save_every_steps", "save_every_minutes", "keep_last":
            if (value := getattr(self, name)) is not None:
                problem = f"{name} is {value!r}, but checkpoint is None. Pass a folder to save in."
                raise ValueError(explain("fit", problem))


def _is_positive(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf
