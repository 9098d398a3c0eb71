"""Batches that `fit` can go through once an epoch."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from hvd._common import explain
from hvd.train._loop.batches import is_iterable
from hvd.train._loop.data_state import DataState, generators_in
from hvd.train._loop.parts import parts_of
from hvd.train._loop.termination import Termination

Source = Iterable[Any] | Callable[[int], Iterable[Any]]


class Data:
    """A DataLoader or the like, or a function from the epoch to its batches."""

    def __init__(self, name: str, source: Source, termination: Termination, is_saved: bool) -> None:
        if isinstance(source, Iterator) or not (is_iterable(source) or callable(source)):
            problem = (
                f"{name} is a {type(source).__qualname__}, which cannot be read once an epoch. "
                "Pass a DataLoader, a list, or a function that takes the epoch and returns batches."
            )
            raise TypeError(explain("fit", problem))
        self._source: Any = source
        self._termination = termination
        self._epoch: int | None = None  # the latest to be given, with what may outlast it
        self.state = DataState(name, None if is_iterable(source) else source, is_saved)
        self.state.find(source if is_iterable(source) else None)

    def of_epoch(self, epoch: int) -> Iterable[Any]:
        batches = _at_epoch(self._give(epoch), epoch)
        self.state.find(batches)  # after set_epoch, which may make generators anew
        self.state.report_workers()
        return batches

    def generators(self) -> list[torch.Generator]:
        return generators_in(self._source)

    def lasting(self) -> dict[str, Any] | None:
        """The state after the latest pass, if it hands anything on to the next."""
        state = self.state.capture()
        lasts = state["generators"] or "named" in state or any(state["workers"])
        return state | {"epoch": self._epoch} if lasts and self._epoch is not None else None

    def restore(self, lasting: dict[str, Any] | None) -> None:
        """A function is asked for that epoch again. What it makes anew is set to no effect."""
        if not lasting:
            return
        batches = self._give(lasting["epoch"])
        self.state.find(batches)
        if self.state.lacks_generators(lasting):
            next(iter(_at_epoch(batches, lasting["epoch"])), None)  # which may make them
            self.state.set_workers(itertools.repeat(False))  # these would pass for the old ones
        self.state.restore(batches, lasting)

    def assume_workers(self, running: bool) -> None:
        """For a checkpoint that does not say."""
        if is_iterable(self._source):
            self._give(0)
            self.state.set_workers(itertools.repeat(running))

    def _give(self, epoch: int) -> Iterable[Any]:
        batches: Iterable[Any] = self._source if is_iterable(self._source) else self._source(epoch)
        self._termination.spare(part for part in parts_of(batches) if isinstance(part, DataLoader))
        self._epoch = epoch
        return batches


def length(batches: Any) -> int | None:
    try:
        return len(batches)
    except TypeError:  # a stream has none
        return None


def _at_epoch(batches: Iterable[Any], epoch: int) -> Iterable[Any]:
    for part in reversed(parts_of(batches)):  # a wrapper has the last word on what it wraps
        if hasattr(part, "set_epoch"):  # as DistributedSampler has
            part.set_epoch(epoch)
    for part in parts_of(batches):
        if isinstance(part, DataLoader) and part.persistent_workers:
            _restart_stale_workers(part)
    return batches


def _restart_stale_workers(loader: DataLoader[Any]) -> None:
    """Workers hold copies of the data set, which `set_epoch` does not reach."""
    if any(hasattr(part, "set_epoch") for part in parts_of(loader.dataset)):
        loader._iterator = None
