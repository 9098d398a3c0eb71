"""torch's options objects, and the plain arguments that a group's methods take in their place."""

import math
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.distributed import ReduceOp

UNSET = timedelta(milliseconds=-1)


def seconds_of(timeout: timedelta) -> float:
    """torch's zero is no limit."""
    return timeout.total_seconds() or math.inf


def options(values: tuple[Any, ...], named: dict[str, Any], *names: str) -> Any:
    """From what follows a method's tensors: options, or the arguments `names` and a timeout."""
    if values and hasattr(values[0], "timeout"):
        return values[0]
    if "opts" in named:
        return named["opts"]
    given = dict(zip((*names, "timeout"), values, strict=False), **named)
    op = given.get("op", ReduceOp.SUM)
    return SimpleNamespace(
        reduceOp=op if type(op) is ReduceOp else ReduceOp(op),
        rootRank=given.get("root", 0),
        timeout=given.get("timeout") or UNSET,
    )


def listed(tensors: Any) -> list[Tensor]:
    """From a tensor, a list of them, or a list of lists."""
    if type(tensors) is list and tensors and type(tensors[0]) is Tensor:  # `isinstance` is slow
        return tensors.copy()
    if type(tensors) is Tensor or isinstance(tensors, Tensor):
        return [tensors]
    if tensors and not isinstance(tensors[0], Tensor):
        return [tensor for inner in tensors for tensor in inner]
    return list(tensors)
