"""torch's tensors as memory: what to hand the engine, and which of them overlap."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

Tensors = Sequence[Tensor]
Span = tuple[int, int, Tensor]  # the first address, the one past the last, and whose they are

# Slices of one tensor need a few steps. Beyond this many, an overlap is assumed.
_MOST_STEPS = 10_000


def bare(tensors: Tensors) -> list[Tensor]:
    """The same memory, out of autograd's sight, as torch's own back ends write it."""
    found = []
    for tensor in tensors:
        if type(tensor) is not Tensor and hasattr(tensor, "trigger_wait"):
            tensor = tensor.trigger_wait()  # the result of a functional collective
        found.append(tensor if tensor.is_sparse else tensor.data)
    return found


def is_written_directly(tensor: Tensor) -> bool:
    """Whether the engine surely writes this memory, and not a copy that must be brought back."""
    is_dense = tensor.layout is torch.strided and tensor.is_contiguous()
    return is_dense and tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg())


def joined(tensors: Tensors) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def spread(source: Tensor, outputs: Tensors) -> None:
    """The reverse of `joined`."""
    parts = source.view(-1).split([output.numel() for output in outputs])
    for output, part in zip(outputs, parts, strict=True):
        output.copy_(part.view(output.shape))


def spans(tensors: Tensors) -> list[Span]:
    found = []
    for tensor in tensors:
        if tensor.layout is not torch.strided:
            found.append((id(tensor), id(tensor) + 1, tensor))  # its memory will be replaced
        elif length := tensor.nbytes:
            if not tensor.is_contiguous():
                steps = zip(tensor.shape, tensor.stride(), strict=True)
                length = (1 + sum((count - 1) * step for count, step in steps)) * tensor.itemsize
            start = tensor.data_ptr()
            found.append((start, start + length, tensor))
    return found


def overlap(some: list[Span], others: list[Span]) -> bool:
    for start, end, tensor in some:
        for other_start, other_end, other in others:
            if start < other_end and other_start < end and _share_elements(tensor, other):
                return True
    return False


def _share_elements(first: Tensor, second: Tensor) -> bool:
    """The columns of a matrix interleave, and a halo exchange has several pending at once."""
    if first is second or (first.is_contiguous() and second.is_contiguous()):
        return True
    return bool(np.may_share_memory(_outline(first), _outline(second), _MOST_STEPS))  # type: ignore[arg-type]


def _outline(tensor: Tensor) -> Any:
    """An array with the tensor's addresses, which may be a GPU's. Never read it."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(step * tensor.itemsize for step in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
