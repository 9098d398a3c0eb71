"""Looking into the data, for its loaders, samplers and data sets, and for what they hold."""

import contextlib
import dis
import functools
import sys
from collections import deque
from collections.abc import Iterator
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch.utils.data import DataLoader, Dataset, Sampler

_KINDS = DataLoader, Dataset, Sampler
_USUAL_NAMES = "batch_sampler", "sampler", "dataset"  # which may hold objects of any class
_METHODS = "__call__", "__getitem__", "__iter__", "forward"
_OF_WORKERS = "_iterator", "worker_init_fn"  # a loader's, which change as it is read

# Smaller limits would miss a long Compose, or one of (transform, weight) pairs. With larger ones,
# the search would go through more of the examples.
_MOST_TRANSFORMS = 100
_MOST_ITEMS = 16  # of any other kind
_MOST_STEPS = 2  # in a row, through objects that are neither callable nor parts


def parts_of(source: object) -> list[Any]:
    """`source`, and the loaders, samplers and data sets within it at any depth, outermost first."""
    found: dict[int, object] = {}
    pending = [source]
    while pending:
        part = pending.pop()
        if part is not None and id(part) not in found:
            found[id(part)] = part
            pending += reversed(_members(part))
    return list(found.values())


def held_by(roots: dict[str, object]) -> Iterator[tuple[str, Any]]:
    """What the `roots` refer to, nearest first, with paths such as "1.transform.steps.0.rng".

    Cost: linear in the parts and callables that it reaches, however many examples they hold.
    """
    seen = {id(root) for root in roots.values()}
    pending = deque((path, root, 0) for path, root in roots.items())
    while pending:
        path, holder, steps = pending.popleft()
        for name, value in _references(holder).items():
            yield f"{path}.{name}", value
            further = 0 if callable(value) or issubclass(type(value), _KINDS) else steps + 1
            if further <= _MOST_STEPS and id(value) not in seen:
                seen.add(id(value))
                pending.append((f"{path}.{name}", value, further))


def _members(part: object) -> list[object]:
    members = [getattr(part, name, None) for name in _USUAL_NAMES]
    for value in getattr(part, "__dict__", {}).values():
        items = value.values() if isinstance(value, dict) else value
        items = items if isinstance(value, dict | list | tuple) else [value]
        # By its first item, since a list may hold all the examples.
        if _is_part(next(iter(items), None)):
            members += filter(_is_part, items)
    return members


def _is_part(value: object) -> bool:
    return isinstance(value, _KINDS) or hasattr(type(value), "set_epoch")


def _references(holder: Any) -> dict[Any, Any]:
    """Through the built-in types, since a proxy's or a lazy list's own methods may load data."""
    kind = type(holder)
    if issubclass(kind, type | ModuleType):
        return {}
    if kind is FunctionType:
        return _variables(holder)
    if kind in (MethodType, BuiltinMethodType):
        return {name: getattr(holder, name, None) for name in ("__self__", "__func__")}
    found: dict[Any, Any] = dict(_methods_of(kind))
    if issubclass(kind, functools.partial):
        found |= {"func": holder.func, **dict(enumerate(holder.args)), **holder.keywords}
    for base in list, tuple:
        if issubclass(kind, base) and _is_short(base.__len__(holder), base.__iter__(holder)):
            found |= enumerate(base.__iter__(holder))
    if issubclass(kind, dict) and _is_short(dict.__len__(holder), iter(dict.values(holder))):
        for index, (key, value) in enumerate(list(dict.items(holder))):
            found[key if type(key) is str else index] = value
    with contextlib.suppress(Exception):  # it has none, or a property of that name
        found |= object.__getattribute__(holder, "__dict__")
    if issubclass(kind, DataLoader):
        return {name: value for name, value in found.items() if name not in _OF_WORKERS}
    return found


def _is_short(length: int, items: Iterator[object]) -> bool:
    return length <= _MOST_ITEMS or (length <= _MOST_TRANSFORMS and _is_transform(next(items)))


def _is_transform(item: object) -> bool:
    """Alone, or in a pair with its name or weight."""
    if (type(item) is tuple or type(item) is list) and len(item) == 2:
        return any(map(callable, item))
    return callable(item)


def _methods_of(kind: type) -> Iterator[tuple[str, FunctionType]]:
    """Without running descriptors, of which a mock's make more mocks for ever."""
    for name in _METHODS:
        method = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
        if type(method) is FunctionType:
            yield name, method


def _variables(function: FunctionType) -> dict[Any, Any]:
    """Its defaults, its closure, and the globals that it uses."""
    found: dict[Any, Any] = dict(enumerate(function.__defaults__ or ()))
    found |= function.__kwdefaults__ or {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    scope = function.__globals__
    if scope.get("__name__", "").partition(".")[0] in sys.stdlib_module_names:
        return found  # tempfile's generator, say, is not the data's
    return found | {name: scope.get(name) for name in _globals_of(function.__code__)}


@functools.lru_cache(maxsize=4096)
def _globals_of(code: CodeType) -> list[str]:
    """Unlike `inspect.getclosurevars`, with those of comprehensions and without attributes."""
    names = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return names + [name for each in inner for name in _globals_of(each)]
