"""A progress bar for one epoch."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from hvd.train._history import EpochResult


class Progress:
    """Counts this rank's training batches on standard error, and ends with the epoch's losses."""

    def __init__(self, epoch: int, batches: Any, shown: bool) -> None:
        total = None
        with contextlib.suppress(TypeError):  # a stream has no length
            total = len(batches)
        self._batches = batches
        self._bar = tqdm(desc=f"epoch {epoch}", total=total, unit="batch", disable=not shown)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._batches:
            yield batch
            self._bar.update()

    def show(self, result: EpochResult) -> None:
        text = f"loss {result.training_loss:.4g}"
        if result.validation_loss is not None:
            text += f", validation {result.validation_loss:.4g}"
        self._bar.set_postfix_str(text, refresh=False)

    def close(self) -> None:
        self._bar.close()
