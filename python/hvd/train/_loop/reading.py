"""Reading an epoch's batches so that a resumed run can read the same, and can tell if it has not.

Data may draw from a global generator that the model draws from too, as a shuffle buffer does beside
dropout. Reading it again without the model would give it other numbers. So the generator's state is
noted for each batch that drew from it after something else had, and is set again on the way back.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from hvd.train._loop.batches import batch_checksum
from hvd.train._loop.packed_states import GENERATORS

# For each generator, which is 20 MiB for torch's. The latest decide what a shuffle buffer holds.
_MOST_STATES = 4096
_END = object()


class Reading:
    """The batches of one epoch. `saved` is the `draws()` of the reading that this one repeats."""

    def __init__(self, batches: Iterable[Any], is_saved: bool, saved: dict[str, Any]) -> None:
        self._batches = _lazily(batches)
        self._ahead: list[Any] = []  # what `peek` has read
        self._error: Exception | None = None  # or has met with
        self._count = 0
        names = GENERATORS if is_saved and not _is_ordered_at_once(batches) else ()
        self._trails = {name: _Trail(*GENERATORS[name], saved.get(name)) for name in names}

    def __iter__(self) -> Iterator[Any]:
        while (batch := self._ahead.pop() if self._ahead else self._read()) is not _END:
            yield batch

    def peek(self) -> int | None:
        """The next batch's checksum, or None at the end. An error waits, so as to stop no save."""
        try:
            self._ahead = self._ahead or [self._read()]
        except Exception as error:
            self._error = error
            return -1
        return None if self._ahead[0] is _END else batch_checksum(self._ahead[0])

    def draws(self) -> dict[str, Any]:
        return {name: trail.state() for name, trail in self._trails.items() if trail.noted}

    def _read(self) -> Any:
        if self._error is not None:
            raise self._error
        for trail in self._trails.values():
            trail.before(self._count)
        batch = next(self._batches, _END)
        for trail in self._trails.values():
            trail.after(self._count)
        self._count += 1
        return batch


class _Trail:
    """One generator's states, by the number of the batch that was read in them."""

    def __init__(self, get: Callable[[], bytes], put: Callable[[bytes], None], saved: Any) -> None:
        self._get, self._put = get, put
        self._saved = dict(zip(*saved, strict=True)) if saved else {}
        self._found = self._left = get()  # by this batch, and by the last that drew
        self.noted: deque[tuple[int, bytes]] = deque(maxlen=_MOST_STATES)

    def before(self, batch: int) -> None:
        if batch in self._saved:
            self._put(self._saved.pop(batch).tobytes())
        self._found = self._get()

    def after(self, batch: int) -> None:
        if (state := self._get()) != self._found:
            if self._found != self._left:
                self.noted.append((batch, self._found))
            self._left = state

    def state(self) -> Any:
        batches, states = zip(*self.noted, strict=True)
        return np.array(batches), np.frombuffer(b"".join(states), np.uint8).reshape(len(states), -1)


def _lazily(batches: Iterable[Any]) -> Iterator[Any]:
    yield from batches


def _is_ordered_at_once(batches: Any) -> bool:
    """torch's samplers draw at the first batch. Later draws only augment, and need no notes."""
    if type(batches) is not DataLoader or isinstance(batches.dataset, IterableDataset):
        return type(batches) in (list, tuple)
    sampler: Any = batches.sampler if batches.batch_sampler is None else batches.batch_sampler
    sampler = sampler.sampler if type(sampler) is BatchSampler else sampler
    return type(sampler).__module__.startswith("torch.")
