"""Noticing that a value has been changed in place, and changing it so."""

import collections
import contextlib
import sys
import types
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hvd import _frameworks
from hvd._arrays import adapter_of

_CONTAINERS = list, tuple, set, frozenset, collections.deque


class Fingerprint:
    """Which objects lie within a value, and the checksum of each array. It reads every byte."""

    def __init__(self, value: object) -> None:
        self._objects: dict[int, object] = {}  # kept alive, so that no new one gets their ids
        self._arrays: list[Any] = []  # of any library; but not those within the script's objects
        self._parts = list(self._walk(value, is_data=True))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self._parts == other._parts

    def read_arrays(self) -> list[Any]:
        return [np.array(_as_array(array)) for array in self._arrays]

    def write_arrays(self, contents: Sequence[Any]) -> None:
        """Put back what `read_arrays` returned, if the value is still laid out alike."""
        present = list(map(_as_array, self._arrays))
        if [each.shape for each in present] != [each.shape for each in contents]:
            return
        for array, old, new in zip(self._arrays, present, contents, strict=True):
            if np.array_equal(old, new):
                continue
            if isinstance(array, np.ndarray | bytearray):
                old[...] = new
            elif hasattr(array, "assign"):
                array.assign(new)
            elif _is_cupys(array):
                adapter_of("sync", array).write_back(new, array)
            else:
                array.detach().copy_(array.new_tensor(new))

    def _walk(self, value: Any, is_data: bool) -> Iterator[int]:
        yield id(value)
        is_known = id(value) in self._objects
        self._objects[id(value)] = value
        if is_known or isinstance(value, int | float | str | bytes):
            return
        if isinstance(value, np.memmap) and not value.flags.writeable:  # a data set, and huge
            return
        if (array := _as_array(value)) is not None:
            self._arrays += [value] if is_data else []
            yield zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            return
        items = _items(value)
        for item in _fields(value) if items is None else items:
            yield from self._walk(item, is_data and items is not None)


def _as_array(value: Any) -> Any:
    with contextlib.suppress(NotImplementedError, TypeError):  # in a graph, or without memory
        if isinstance(value, bytearray):
            value = np.asarray(value)
        elif hasattr(type(value), "detach") and hasattr(type(value), "numpy"):  # torch's tensor
            value = value.detach().cpu().to_dense()
            is_narrow = value.is_floating_point() and value.element_size() < 4
            value = (value.float() if is_narrow else value).numpy(force=True)
        elif hasattr(type(value), "assign") and hasattr(type(value), "numpy"):  # a variable
            value = np.asarray(value.numpy())
        elif _is_cupys(value):
            value = adapter_of("commit", value).to_device(value, "cpu")
    return value if isinstance(value, np.ndarray) and not value.dtype.hasobject else None


def _is_cupys(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def _items(value: Any) -> list[Any] | None:
    """What a container or a model holds. None for any other object."""
    if isinstance(value, types.SimpleNamespace):
        value = vars(value)
    if isinstance(value, dict):
        return [part for item in value.items() for part in item]
    if isinstance(value, _CONTAINERS):
        return list(value)
    if isinstance(value, np.ndarray):
        return list(value.flat)
    packages = _packages(value)
    if "keras" in packages or "tf_keras" in packages:
        return list(getattr(value, "weights", ()))
    if "torch" in packages and hasattr(value, "buffers"):
        return [*value.parameters(), *value.buffers()]
    return None


def _fields(value: Any) -> list[Any]:
    """Those of one of the script's objects. A library's, such as a logger, change by being used."""
    packages = _packages(value)
    if packages[0] in sys.stdlib_module_names or {"hvd", *_frameworks.FRAMEWORKS} & {*packages}:
        return []
    return list(getattr(value, "__dict__", {}).values())


def _packages(value: object) -> list[str]:
    return [base.__module__.partition(".")[0] for base in type(value).__mro__]
