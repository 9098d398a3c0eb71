"""Batches that `fit` can go through once an epoch."""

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
        self._source: Any = source
        self._termination = termination

    def of_epoch(self, epoch: int) -> Iterable[Any]:
        batches: Iterable[Any] = self._source if is_iterable(self._source) else self._source(epoch)
        parts = _parts(batches)
        for part in reversed(parts):  # a wrapper has the last word on what it wraps
            if hasattr(part, "set_epoch"):  # as DistributedSampler has
                part.set_epoch(epoch)
        loaders = [part for part in parts if isinstance(part, DataLoader)]
        self._termination.spare(loaders)
        for loader in loaders:
            if loader.persistent_workers:
                _restart_stale_workers(loader)
        return batches

    def generators(self) -> list[torch.Generator]:
        return generators_in(self._source)

    def resume(self, epoch: int) -> None:
        """Persistent workers have been running since epoch 0."""
        loaders = persistent_loaders(self._source)
        self._termination.spare(loaders)
        for loader in loaders:
            set_workers(loader, running=epoch > 0)


def length(batches: Any) -> int | None:
    try:
        return len(batches)
    except TypeError:  # a stream has none
        return None


def generators_in(source: object) -> list[torch.Generator]:
    """Those that shuffle, if they are not torch's global one."""
    found = [getattr(part, "generator", None) for part in _parts(source)]
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def persistent_loaders(source: object) -> list[DataLoader[Any]]:
    return [p for p in _parts(source) if isinstance(p, DataLoader) and p.persistent_workers]


def set_workers(loader: DataLoader[Any], running: bool) -> None:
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
