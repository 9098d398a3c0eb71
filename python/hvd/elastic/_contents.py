"""Noticing that a value has been changed in place."""

import collections
import contextlib
import sys
import types
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from hvd import _frameworks

_CONTAINERS = list, tuple, set, frozenset, collections.deque


class Fingerprint:
    """Which objects lie within a value, and the checksum of each array. It reads every byte."""

    def __init__(self, value: object) -> None:
        self._objects: dict[int, object] = {}  # kept alive, so that no new one gets their ids
        self._parts = list(self._walk(value))

    def matches(self, value: object) -> bool:
        return self._parts == Fingerprint(value)._parts

    def _walk(self, value: Any) -> Iterator[int]:
        yield id(value)
        is_known = id(value) in self._objects
        self._objects[id(value)] = value
        if is_known or isinstance(value, int | float | str | bytes):
            return
        if (array := _as_array(value)) is not None:
            yield zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        else:
            for item in _items(value):
                yield from self._walk(item)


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
    return value if isinstance(value, np.ndarray) and not value.dtype.hasobject else None


def _items(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [part for item in value.items() for part in item]
    if isinstance(value, _CONTAINERS):
        return list(value)
    if isinstance(value, np.ndarray):
        return list(value.flat)
    packages = [base.__module__.partition(".")[0] for base in type(value).__mro__]
    if "keras" in packages or "tf_keras" in packages:
        return list(getattr(value, "weights", ()))
    if "torch" in packages and hasattr(value, "buffers"):
        return [*value.parameters(), *value.buffers()]
    # The rest of a library's object, such as a logger, may change by being used.
    is_standard = (
        packages[0] in sys.stdlib_module_names and type(value) is not types.SimpleNamespace
    )
    if is_standard or not {"hvd", *_frameworks.FRAMEWORKS}.isdisjoint(packages):
        return []
    return list(getattr(value, "__dict__", {}).values())
