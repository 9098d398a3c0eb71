"""Tensors whose values lie elsewhere: in a file, or in the shards of a group.

transformers loads and saves a plain model of these by its own rules for names, ties and dtypes, and
no memory is spent on it. Only then are the parts that a rank needs read. A loader of our own would
have to follow those rules for every family; this costs two swapped names, `safe_open` and
`safe_save_file`.
"""

import math
from collections.abc import Callable
from typing import Any, Final

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hvd.torch._sharding import Placement

Index = tuple[slice, ...]

# Of a tensor's rows at a time. More would add to a rank's peak, and less would spend time on calls.
_BLOCK_BYTES: Final = 1 << 20

_aten = torch.ops.aten


class _Source:
    """What a tensor and its aliases read from."""

    def __init__(self, read: Callable[[Index], Tensor]) -> None:
        self._read = read
        self.kept: Tensor | None = None  # once somebody may have written to the values

    def __call__(self, index: Index) -> Tensor:
        return self._read(index) if self.kept is None else self.kept[index]


class Deferred(Tensor):
    """Aliases and casts read nothing. Any other operation reads the whole tensor first."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl
    _source: _Source

    def __new__(
        cls,
        read: Callable[[Index], Tensor],
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device | str = "cpu",
    ) -> "Deferred":
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device(device))
        self._source = read if isinstance(read, _Source) else _Source(read)
        return self

    def read(self, index: Index = ()) -> Tensor:
        """It may be a view of a mapped file, whose pages are given up with it."""
        return self._source(index).to(self.dtype)

    def shard(self, placement: Placement, device: torch.device) -> Tensor:
        shard = torch.empty(placement.shard_shape(), dtype=self.dtype, device=device)
        for target, part in zip(placement.pieces(shard), placement.ranges, strict=True):
            if part:
                before = [slice(None)] * placement.dim
                target.copy_(self._source((*before, slice(part.start, part.stop))))
        return shard

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in (_aten.alias.default, _aten.detach.default):
            return cls(args[0]._source, args[0].shape, args[0].dtype, args[0].device)
        if func is _aten._to_copy.default and kwargs.get("device") in (None, args[0].device):
            dtype = kwargs.get("dtype") or args[0].dtype
            return cls(args[0].read, args[0].shape, dtype, args[0].device)
        if func is _aten.equal.default and all(isinstance(arg, cls) for arg in args):
            a, b = args  # the two ends of a tie, where a file has both
            return a.shape == b.shape and all(a.read(i).equal(b.read(i)) for i in row_blocks(a))

        def whole(tensor: Deferred) -> Tensor:
            values = tensor.read()
            if func.is_view or func._schema.is_mutable:
                tensor._source.kept = values
            return values

        args, kwargs = tree_map_only(cls, whole, (args, kwargs))
        return func(*args, **kwargs)


def row_blocks(tensor: Tensor) -> list[Index]:
    if not tensor.ndim or not tensor.numel():
        return [()] * tensor.numel()
    rows = max(1, _BLOCK_BYTES // (math.prod(tensor.shape[1:]) * tensor.element_size()))
    return [(slice(start, start + rows),) for start in range(0, len(tensor), rows)]
