"""Batches that `fit` can go through once an epoch."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from hvd._common import explain
from hvd.train._loop.batches import is_iterable

Source = Iterable[Any] | Callable[[int], Iterable[Any]]


class Data:
    """A DataLoader or the like, or a function from the epoch to its batches."""

    def __init__(self, name: str, source: Source) -> None:
        if isinstance(source, Iterator) or not (is_iterable(source) or callable(source)):
            problem = (
                f"{name} is a {type(source).__qualname__}, which cannot be read once an epoch. "
                "Pass a DataLoader, a list, or a function that takes the epoch and returns batches."
            )
            raise TypeError(explain("fit", problem))
        self._source: Any = source

    def of_epoch(self, epoch: int) -> Iterable[Any]:
        batches: Iterable[Any] = self._source if is_iterable(self._source) else self._source(epoch)
        for part in _parts(batches):
            if hasattr(part, "set_epoch"):  # as DistributedSampler has
                part.set_epoch(epoch)
        return batches

    def generators(self) -> list[torch.Generator]:
        """Those that shuffle, if they are not torch's global one."""
        found = [getattr(part, "generator", None) for part in _parts(self._source)]
        return [generator for generator in found if isinstance(generator, torch.Generator)]


def _parts(loader: object) -> list[Any]:
    batcher = getattr(loader, "batch_sampler", None)
    inner = [getattr(owner, "sampler", None) for owner in (loader, batcher)]
    parts = [loader, batcher, *inner, getattr(loader, "dataset", None)]
    return list({id(part): part for part in parts}.values())
