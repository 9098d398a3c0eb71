"""Batches that `fit` can go through once an epoch."""

import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from hvd._common import explain
from hvd.train._checkpoint import randomness
from hvd.train._loop.batches import is_iterable
from hvd.train._loop.termination import Termination

Source = Iterable[Any] | Callable[[int], Iterable[Any]]

_KINDS = DataLoader, Dataset, Sampler
_USUAL_NAMES = "batch_sampler", "sampler", "dataset"  # which may hold objects of any class


class Data:
    """A DataLoader or the like, or a function from the epoch to its batches."""

    def __init__(self, name: str, source: Source, termination: Termination) -> None:
        if isinstance(source, Iterator) or not (is_iterable(source) or callable(source)):
            problem = (
                f"{name} is a {type(source).__qualname__}, which cannot be read once an epoch. "
                "Pass a DataLoader, a list, or a function that takes the epoch and returns batches."
            )
            raise TypeError(explain("fit", problem))
        self._name = name
        self._source: Any = source
        self._termination = termination
        self._epoch: int | None = None  # the latest to be given, with what may outlast it
        self._loaders: list[weakref.ref[DataLoader[Any]]] = []
        self._lost: set[str] = set()  # the generators that a warning has named
        self.find_generators(source if is_iterable(source) else None)

    def of_epoch(self, epoch: int) -> Iterable[Any]:
        batches = _at_epoch(self._give(epoch), epoch)
        self.find_generators(batches)  # set_epoch may have made them anew
        return batches

    def generators(self) -> list[torch.Generator]:
        return generators_in(self._source)

    def find_generators(self, batches: object) -> None:
        """Again after reading `batches`, which may make theirs only then."""
        self._generators, self._others = generators_in(batches), _other_generators(batches)

    def generator_states(self) -> dict[str, Any]:
        states: dict[str, Any] = {"generators": [each.get_state() for each in self._generators]}
        if named := {name: randomness.get_state(each) for name, each in self._others.items()}:
            states["named"] = randomness.pack(named)
        return states

    def set_generators(self, states: dict[str, Any]) -> None:
        unnamed, named = _unpacked(states)
        for generator, saved in zip(self._generators, unnamed, strict=False):
            generator.set_state(saved)
        lost = set()
        for name, saved in named.items():
            try:
                randomness.set_state(self._others[name], saved)
            except (KeyError, TypeError, ValueError, RuntimeError):  # gone, or of another kind
                lost.add(f"`{name.split('.')[1]}`")
        if names := ", ".join(sorted(lost - self._lost)):
            self._lost |= lost
            problem = (
                f"the checkpoint has the generator {names} of {self._name}, which is now missing "
                "or of another kind. The run goes on, but may repeat an earlier epoch's order or "
                "augmentation. Make the same kind of generator in __init__."
            )
            warnings.warn(explain("fit", problem), stacklevel=1)

    def state(self) -> dict[str, Any]:
        """Of the generators and workers that may last from one pass to the next."""
        loaders = [loader() for loader in self._loaders]
        workers = [loader is not None and loader._iterator is not None for loader in loaders]
        return self.generator_states() | {"workers": workers}

    def set_state(self, batches: object, state: dict[str, Any]) -> None:
        for loader, running in zip(persistent_loaders(batches), state["workers"], strict=False):
            _set_workers(loader, running)
        self.find_generators(batches)
        self.set_generators(state)

    def lasting(self) -> dict[str, Any] | None:
        """The `state` after the latest pass, if it hands anything on to the next."""
        state = self.state()
        lasts = self._generators or self._others or any(state["workers"])
        return state | {"epoch": self._epoch} if lasts and self._epoch is not None else None

    def restore(self, lasting: dict[str, Any] | None) -> None:
        """A function is asked for that epoch again. What it makes anew is set to no effect."""
        if not lasting:
            return
        batches = self._give(lasting["epoch"])
        unnamed, named = _unpacked(lasting)
        if len(unnamed) > len(self._generators) or named.keys() - self._others.keys():
            next(iter(_at_epoch(batches, lasting["epoch"])), None)  # which may make them
        self.set_state(batches, lasting)

    def assume_workers(self, running: bool) -> None:
        """For a checkpoint that does not say."""
        if is_iterable(self._source):
            for loader in persistent_loaders(self._give(0)):
                _set_workers(loader, running)

    def _give(self, epoch: int) -> Iterable[Any]:
        batches: Iterable[Any] = self._source if is_iterable(self._source) else self._source(epoch)
        self._termination.spare(part for part in _parts(batches) if isinstance(part, DataLoader))
        self._epoch = epoch
        self.find_generators(batches)
        self._loaders = [weakref.ref(loader) for loader in persistent_loaders(batches)]
        return batches


def length(batches: Any) -> int | None:
    try:
        return len(batches)
    except TypeError:  # a stream has none
        return None


def generators_in(source: object) -> list[torch.Generator]:
    """The `generator` of each loader and sampler that does not use torch's global one."""
    found = [getattr(part, "generator", None) for part in _parts(source)]
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def persistent_loaders(source: object) -> list[DataLoader[Any]]:
    return [p for p in _parts(source) if isinstance(p, DataLoader) and p.persistent_workers]


def _at_epoch(batches: Iterable[Any], epoch: int) -> Iterable[Any]:
    for part in reversed(_parts(batches)):  # a wrapper has the last word on what it wraps
        if hasattr(part, "set_epoch"):  # as DistributedSampler has
            part.set_epoch(epoch)
    for loader in persistent_loaders(batches):
        _restart_stale_workers(loader)
    return batches


def _unpacked(states: dict[str, Any]) -> tuple[list[torch.Tensor], dict[str, Any]]:
    """The unnamed and the named."""
    return states["generators"], randomness.unpack(*states["named"]) if "named" in states else {}


def _other_generators(source: object) -> dict[str, Any]:
    """Those that `generators_in` leaves, such as a sampler's `rng`, named by where they lie."""
    return {
        f"{index}.{attribute}.{type(value).__name__}": value
        for index, part in enumerate(_parts(source))
        for attribute, value in getattr(part, "__dict__", {}).items()
        if type(value) in randomness.GENERATOR_TYPES
        and not (attribute == "generator" and isinstance(value, torch.Generator))
    }


def _set_workers(loader: DataLoader[Any], running: bool) -> None:
    """A pass that has to start them draws their seed first, and so shuffles otherwise."""
    if not running:
        loader._iterator = None
    elif loader._iterator is None:
        with randomness.preserved(generators_in(loader)):
            iter(loader)


def _parts(source: object) -> list[Any]:
    """`source`, and the loaders, samplers and data sets within it at any depth, outermost first."""
    found: dict[int, object] = {}
    pending = [source]
    while pending:
        part = pending.pop()
        if part is not None and id(part) not in found:
            found[id(part)] = part
            pending += reversed(_members(part))
    return list(found.values())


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


def _restart_stale_workers(loader: DataLoader[Any]) -> None:
    """Workers hold copies of the data set, which `set_epoch` does not reach."""
    if any(hasattr(part, "set_epoch") for part in _parts(loader.dataset)):
        loader._iterator = None
