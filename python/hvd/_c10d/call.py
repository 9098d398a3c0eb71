"""A torch call in the engine's terms, and the checks that several calls share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hvd._c10d.tensors import Tensors
from hvd._c10d.work import Finish
from hvd._common import Sum


class BadArgument(ValueError):
    """Its text lacks the operation and the rank, which the group adds."""


@dataclass(slots=True)
class Call:
    """The arguments of `Engine.submit`, and what is left to do afterwards."""

    kind: str
    inputs: list[Any]
    outputs: list[Any] | None = None
    op: int = Sum
    prescale: float = 1.0
    root: int = 0
    splits: list[int] | None = None
    flat: bool = True
    in_parts: bool = False
    finish: Finish | None = None


@dataclass(slots=True)
class Members:
    rank: int
    size: int
    ranks: tuple[int, ...]  # in the engine's World

    def label(self, operation: str) -> str:
        """The words that open its errors."""
        return f"{operation} on rank {self.ranks[self.rank]}"

    def world_rank(self, what: str, rank: int) -> int:
        if not 0 <= rank < self.size:
            raise BadArgument(f"the {what} is {rank}. Pass one of the group's {self.size} ranks.")
        return self.ranks[rank]

    def require_one_each(self, what: str, tensors: Tensors, like: Tensor) -> None:
        if len(tensors) != self.size:
            raise BadArgument(
                f"the {what} list has {len(tensors)} tensors. Pass {self.size}, one for each rank."
            )
        for tensor in tensors:
            require_alike(tensor, like)


# From the tensors that a call writes, those that it only reads, and torch's options.
Plan = Callable[[Members, list[Tensor], list[Tensor], Any], Call]


def only(tensors: Tensors) -> Tensor:
    if len(tensors) != 1:
        raise BadArgument(f"got {len(tensors)} tensors. Make one call for each.")
    return tensors[0]


def pairs(outputs: Tensors, inputs: Tensors) -> "zip[tuple[Tensor, Tensor]]":
    if len(outputs) != len(inputs):
        raise BadArgument(f"got {len(outputs)} outputs for {len(inputs)} inputs. Pass one each.")
    return zip(outputs, inputs)  # noqa: B905


def require_alike(tensor: Tensor, other: Tensor) -> None:
    if tensor.dtype is not other.dtype or tensor.device != other.device:
        raise BadArgument(
            f"one tensor is {tensor.dtype} on {tensor.device}, and another {other.dtype} on "
            f"{other.device}. Convert one of them."
        )


def require_elements(what: str, tensor: Tensor, count: int) -> None:
    if tensor.numel() != count:
        raise BadArgument(
            f"{what} has shape {list(tensor.shape)}. Pass a tensor of {count} elements."
        )
