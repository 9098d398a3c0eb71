"""Pickling values that refer to a state's models and optimizers, without copying those.

A copy would train apart from the original. So the pickle names the object, and the process that
loads it puts in its own.
"""

import contextlib
import io
import pickle
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO

import torch

from hvd.torch._sharding import first_gpu, onto, parameters_of, sharding_of

_Key = tuple[object, ...]

_PROTOCOL = 4  # torch's default writes bytes as text


def _reference(key: _Key, content: torch.Tensor | None, is_alias: bool) -> Any:
    """Commits name this function, so it cannot move. `References.load` stands in for it."""
    raise pickle.UnpicklingError(f"only a TorchState that holds {key[0]!r} can load this.")


class References:
    """The objects that a state restores in place: `values`, and the modules and tensors in them."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self._objects: dict[_Key, Any] = {}
        self._keys: dict[object, _Key] = {}
        # Modules first, since they keep their parameters' contents, and optimizers do not.
        for name in sorted(values, key=lambda name: not isinstance(values[name], torch.nn.Module)):
            for path, value in _within(values[name]):
                self._objects[key := (name, *path)] = value
                self._keys.setdefault(id(value), key)
                if alias := _alias_key(value):
                    self._keys.setdefault(alias, key)

    def dump(self, value: object, file: BinaryIO, module: Any) -> None:
        """`torch.save`, with the pickler of `module`."""
        torch.save(value, file, self._pickling(module, lambda _: NotImplemented), _PROTOCOL)

    def tensors_in(self, value: object, module: Any) -> list[torch.Tensor]:
        """The tensors of which `dump` would write copies."""
        found: list[torch.Tensor] = []

        def note(tensor: torch.Tensor) -> object:
            found.append(tensor)
            return tuple, ()

        self._pickling(module, note).Pickler(io.BytesIO()).dump(value)
        return found

    def load(self, file: BinaryIO, *, on_trial: bool = False) -> Any:
        """On trial, it changes nothing and stays in host memory."""

        def resolve(key: _Key, content: torch.Tensor | None, is_alias: bool) -> Any:
            if key not in self._objects:
                raise pickle.UnpicklingError(f"a value refers to {key}, which this state lacks.")
            own = self._objects[key]
            if content is not None and not on_trial:
                own.detach().copy_(content)
            return own.detach() if is_alias else own

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                found = super().find_class(module, name)
                return resolve if found is _reference else found

        module = types.SimpleNamespace(__name__=__name__, Unpickler=Unpickler)
        location = "cpu" if on_trial else onto(first_gpu(self._objects.values()))
        return torch.load(file, location, module, weights_only=False)

    def _pickling(self, module: Any, reduce_tensor: Callable[[torch.Tensor], object]) -> Any:
        reduce = self._reduce

        class Pickler(module.Pickler):  # type: ignore[misc]
            def reducer_override(self, value: Any) -> Any:
                if reduced := reduce(value):
                    return reduced
                if isinstance(value, torch.Tensor):
                    return reduce_tensor(value)
                inherited = getattr(super(), "reducer_override", None)
                return inherited(value) if inherited else NotImplemented

        return types.SimpleNamespace(__name__=__name__, Pickler=Pickler)

    def _reduce(self, value: object) -> object:
        key = self._keys.get(id(value)) or self._keys.get(_alias_key(value))
        if key is None:
            return None
        own = self._objects[key]
        content = own.detach().clone() if key[1:2] == ("stepped",) else None
        return _reference, (key, content, value is not own)


def _within(value: object) -> Iterator[tuple[_Key, object]]:
    yield (), value
    if isinstance(value, torch.nn.Module):
        for name, module in value.named_modules():
            yield ("module", name), module
        for name, tensor in (*value.named_parameters(), *value.named_buffers()):
            yield ("tensor", name), tensor
    elif isinstance(value, torch.optim.Optimizer):
        for index, param in enumerate(parameters_of(value)):
            yield ("stepped", index), param
        for index, original in enumerate(getattr(value, "_originals", ())):
            yield ("original", index), original
        if sharding := sharding_of(value):
            yield ("sharding",), sharding


def _alias_key(value: object) -> object:
    """What a tensor shares with its aliases, such as `.data` and a state dict's entry."""
    with contextlib.suppress(RuntimeError, ValueError):  # a sparse or a lazy one has no address
        if isinstance(value, torch.Tensor) and value.data_ptr():
            return value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
    return None
