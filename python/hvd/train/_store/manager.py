"""The owner of mirrors' memory."""

from typing import TypeVar

import torch
from torch import Tensor

from hvd._common import explain
from hvd.train._store import devices

_Self = TypeVar("_Self", bound="MirrorManager")


class MirrorManager:
    """Allocates mirrors, and frees them all on `close` or at the end of a `with` block.

    `device` is the one device of a store that has no server. Mirrors of floating-point tensors get
    `dtype`, if one is given.
    """

    def __init__(self, device: devices.Device = "cpu", dtype: torch.dtype | None = None) -> None:
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            problem = f"dtype is {dtype!r}. Pass a floating-point one, such as torch.bfloat16."
            raise ValueError(explain("MirrorManager", problem))
        self.device = devices.usable("MirrorManager", device)
        self.dtype = dtype
        self.closed = False
        self._tensors: dict[int, Tensor] = {}

    @property
    def nbytes(self) -> int:
        """The total size of its mirrors, in bytes."""
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def close(self) -> None:
        """Free the mirrors and their gradients. Any that the program still holds become empty."""
        self.closed = True
        with torch.inference_mode(False):
            for tensor in self._tensors.values():
                tensor.grad = None
                tensor.data = torch.empty(
                    0, dtype=tensor.dtype, device=tensor.device, layout=tensor.layout
                )
        self._tensors.clear()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _dtype_for(self, tensor: Tensor) -> torch.dtype:
        return self.dtype if self.dtype and tensor.is_floating_point() else tensor.dtype

    def _copy(self, tensor: Tensor, device: torch.device) -> Tensor:
        with torch.inference_mode(False):  # a mirror made for prediction may be trained later
            copy = tensor.detach().to(device, self._dtype_for(tensor), copy=True)
        vars(copy).update(vars(tensor) | vars(copy))  # such as a flag that a regulariser reads
        if isinstance(tensor, torch.nn.Parameter):  # so that parallel layers know it for a weight
            vars(copy)["_is_param"] = True
        self._tensors[id(copy)] = copy
        return copy

    def _release(self, tensor: Tensor) -> None:
        del self._tensors[id(tensor)]
