"""Tensors that know that they are shards, and hand that on to their copies and to torch's files.

Only the methods that copy or fill are overridden, so arithmetic costs what it does on any tensor.
"""

import functools
from collections.abc import Callable
from typing import Any, Final, TypeVar

import torch
from torch import Tensor, nn

from hvd._common import explain
from hvd.torch._patches import as_base_class
from hvd.torch._placement import Placement, place, placement_of

T = TypeVar("T", bound=Tensor)

# The methods whose result has the same elements in the same places.
COPIES: Final = frozenset(
    {"bfloat16", "clone", "contiguous", "cpu", "cuda", "detach", "double", "float", "half"}
    | {"pin_memory", "to", "type_as"}
)
_DRAWS: Final = "bernoulli_", "exponential_", "log_normal_", "normal_", "random_", "uniform_"
# [the shard's index, the number of shards]. Files hold it under this name: as an attribute of a
# plain tensor, which `weights_only` loads, and in a state dict's metadata.
MARK: Final = "hvd_shard"


class Shard(Tensor):
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @property
    def data(self) -> Tensor:
        return _marked_like(self, super().data)

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: Any) -> Tensor:
        with as_base_class([self]):
            return _marked_like(self, self.__deepcopy__(memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        with as_base_class([self]):
            return self.__reduce_ex__(protocol)


class ShardParameter(nn.Parameter, Shard):
    __deepcopy__, __reduce_ex__ = Shard.__deepcopy__, Shard.__reduce_ex__


def mark(tensor: T, placement: Placement) -> T:
    """Make `tensor` itself known as a shard."""
    place(tensor, placement)
    vars(tensor)[MARK] = mark_for(placement)
    if type(tensor) in (Tensor, nn.Parameter):  # a subclass has behaviour of its own to keep
        tensor.__class__ = Shard if type(tensor) is Tensor else ShardParameter  # type: ignore[assignment]
    return tensor


def mark_for(placement: Placement) -> list[int]:
    return [placement.group.index, placement.group.size]


def unmarked(value: Any) -> Any:
    """A plain alias of a shard, and any other value as it is."""
    return Tensor.detach(value) if isinstance(value, Tensor) and hasattr(value, MARK) else value


def check_own(name: str, saved: list[int] | None, placement: Placement, mend: str) -> None:
    """Another member's shard often has the right shape, so torch would load it."""
    if saved is not None and saved != (own := mark_for(placement)):
        problem = (
            f"{name} is shard {saved[0]} of {saved[1]}, and this rank holds shard {own[0]} "
            f"of {own[1]}. {mend}"
        )
        raise ValueError(explain("load_state_dict", problem))


def new_parameter(new: Any, cls: type, data: Any = None, requires_grad: bool = True) -> Any:
    """`nn.Parameter.__new__`, which by itself refuses a ShardParameter for its `detach`."""
    if isinstance(data, Shard):
        return _marked_like(data, new(cls, Tensor.detach(data), requires_grad))
    return new(cls, data, requires_grad)


def filling_the_whole(fill: Callable[..., Any]) -> Callable[..., Any]:
    """An in-place initialiser that gives a shard its part of what it would give the full tensor.

    The members then differ as the parts of one tensor do. Each holds that tensor for the moment.
    """

    @functools.wraps(fill)
    def fill_shard(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        placement = placement_of(tensor)
        if placement is None:
            return fill(tensor, *args, **kwargs)
        full = fill(tensor.new_empty(placement.shape), *args, **kwargs)
        unmarked(tensor).copy_(placement.take(full))
        return tensor

    return fill_shard


def _marked_like(original: Tensor, copy: Tensor) -> Tensor:
    placement = placement_of(original)
    return copy if placement is None or copy is original else mark(copy, placement)


def _copying(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(method)
    def copy(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return _marked_like(self, method(self, *args, **kwargs))

    return copy


for _name in COPIES:
    setattr(Shard, _name, _copying(getattr(Tensor, _name)))
for _name in _DRAWS:
    setattr(Shard, _name, filling_the_whole(getattr(Tensor, _name)))
