"""Handling a batch, which is any nest of tensors and other objects."""

import copy
import dataclasses
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from hvd._common import explain
from hvd.torch._checksum import checksums, digest


def is_iterable(batches: object) -> bool:
    """Without calling `iter`, which would start a DataLoader's workers and draw a seed."""
    return isinstance(batches, Iterable) or hasattr(batches, "__getitem__")


def iterate_batches(operation: str, batches: Iterable[Any]) -> Iterator[Any]:
    if not is_iterable(batches):
        problem = f"batches is a {type(batches).__qualname__}. Pass a DataLoader or other iterable."
        raise TypeError(explain(operation, problem))
    return iter(batches)


def move_batch(batch: Any, device: torch.device) -> Any:
    """With every tensor, and every other object that has a `to` method, on `device`."""
    target = torch.device("cpu") if device.type == "cpu" else device  # "cpu:1" would copy
    return tree_map(lambda leaf: leaf.to(target) if hasattr(leaf, "to") else leaf, batch)


def copy_batch(batch: Any, gpu: torch.device | None = None) -> Any:
    """A copy that shares nothing with `batch`. Tensors that are not on the host go to `gpu`."""

    def copy_of(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return copy.deepcopy(leaf)
        # A deep copy of a slice of a data set would copy the whole data set.
        clone = leaf.detach().to(leaf.device if leaf.is_cpu else gpu or leaf.device, copy=True)
        return clone.requires_grad_(leaf.requires_grad)

    return tree_map(copy_of, batch)


def batch_checksum(batch: Any) -> int:
    """Of its dense tensors, arrays, numbers and strings. Other objects may hold anything."""
    if dataclasses.is_dataclass(batch):
        batch = {each.name: getattr(batch, each.name, None) for each in dataclasses.fields(batch)}
    if isinstance(batch, Mapping):  # whose order may come from a set's
        return batch_checksum(sorted(map(batch_checksum, batch.items())))
    if isinstance(batch, list | tuple):
        return digest(list(map(batch_checksum, batch)))
    if type(batch) is Tensor and batch.layout is torch.strided:
        is_odd = batch.is_nested or batch.is_quantized or batch.is_meta
        return 0 if is_odd else checksums([batch])[0]
    if isinstance(batch, np.ndarray | np.generic) and not batch.dtype.hasobject:
        return zlib.crc32(batch.tobytes())
    return zlib.crc32(ascii(batch).encode()) if type(batch) in (int, float, str, bytes) else 0
