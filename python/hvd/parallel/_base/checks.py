"""Bad input on one rank, turned into an error on every rank that would wait for it.

Set-up calls use `all_or_none`. Forward and backward passes cannot afford its exchange, so a rank
with bad input makes the group's next collective fail instead.
"""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any, TypeVar

import torch

from hvd import _collectives
from hvd._common import explain
from hvd.exceptions import RankError
from hvd.torch._sharding import Group

T = TypeVar("T")

CHANNEL = "hvd.parallel"  # one name for every pass, so that ranks out of step fail to match


@contextmanager
def checking(group: Group, kind: str, *, grouped: bool = False) -> Iterator[None]:
    """If the block raises, so does the `collective` of this kind that the others run next."""
    try:
        yield
    except RankError as error:  # of a collective in the block, so the others have it already
        raise _collectives.as_raised(CHANNEL, error) from None
    except Exception:
        if group.size == 1:
            raise
        with _collectives.failing(kind, CHANNEL, group.process_set, grouped=grouped):
            raise


def collective(call: Callable[..., T], group: Group, *args: Any, **kwargs: Any) -> T:
    """Run one of hvd's blocking collectives among `group`."""
    try:
        return call(*args, name=CHANNEL, process_set=group.process_set, **kwargs)
    except RankError as error:
        raise _collectives.as_raised(CHANNEL, error) from None


def whole_number(operation: str, what: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        problem = f"{what} is {value!r}. Pass an integer of {least} or more."
        raise ValueError(explain(operation, problem))
    return operator.index(value)


def check_rate(operation: str, what: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(explain(operation, f"{what} is {value!r}. Pass a number of 0 or more."))


def check_integers(operation: str, what: str, value: object) -> None:
    if not isinstance(value, torch.Tensor) or value.dtype not in (torch.int32, torch.int64):
        found = value.dtype if isinstance(value, torch.Tensor) else type(value).__qualname__
        raise TypeError(
            explain(operation, f"got {found} for {what}. Pass an int64 or int32 tensor.")
        )


def check_ids(operation: str, what: str, ids: torch.Tensor, count: int) -> None:
    """Raise unless `ids` are integers from 0 to `count` - 1."""
    check_integers(operation, what, ids)
    for extreme in map(int, ids.aminmax()) if ids.numel() else ():
        if not 0 <= extreme < count:
            problem = f"{extreme} among {what} is out of range. Pass 0 to {count - 1}."
            raise IndexError(explain(operation, problem))
