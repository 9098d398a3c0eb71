"""A progress bar for one epoch."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from tqdm import tqdm

from hvd.train._history import EpochResult


class Progress:
    """Counts this rank's training batches on standard error, and ends with the epoch's losses."""

    def __init__(self, epoch: int, shown: bool) -> None:
        self._new_bar = partial(tqdm, desc=f"epoch {epoch}", unit="batch", disable=not shown)
        self._bar = tqdm(disable=True)  # until there are batches

    def counting(self, batches: Iterable[Any], total: int | None) -> Iterator[Any]:
        self._bar = self._new_bar(total=total)
        for batch in batches:
            yield batch
            self._bar.update()

    def show(self, result: EpochResult) -> None:
        text = f"loss {result.training_loss:.4g}"
        if result.validation_loss is not None:
            text += f", validation {result.validation_loss:.4g}"
        self._bar.set_postfix_str(text, refresh=False)

    def close(self) -> None:
        self._bar.close()
