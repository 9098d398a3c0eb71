"""Horovod's base class for data loaders, and its mixin that prefetches on a thread."""

import queue
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

__all__ = ["AsyncDataLoaderMixin", "BaseDataLoader"]

# How long closing waits for a thread that is stuck in the loader's own code, before leaving it.
_CLOSE_SECONDS = 5.0


class BaseDataLoader:
    """Override `__len__` and `_iterate`, and `_process_batch` if batches need more work."""

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        raise NotImplementedError(f"{type(self).__name__} must define __len__.")

    def _iterate(self) -> Iterable[Any]:
        """One epoch's batches."""
        raise NotImplementedError(f"{type(self).__name__} must define _iterate.")

    def _process_batch(self, batch: Any) -> Any:
        """The batch as the training loop gets it. Runs on the loop's thread."""
        return batch

    def __iter__(self) -> Iterator[Any]:
        for batch in self._iterate():
            yield self._process_batch(batch)


class AsyncDataLoaderMixin:
    """Runs `_iterate` on a thread: `class Loader(AsyncDataLoaderMixin, MyLoader)`.

    It keeps up to `async_loader_queue_size` batches ready; 0 turns the thread off. After a loop
    that stops early, the next carries on with the same epoch, so no batch is lost.
    """

    _iterate: Callable[[], Iterable[Any]]
    _process_batch: Callable[[Any], Any]

    def __init__(
        self,
        async_loader_queue_size: int = 64,
        debug_data_loader: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self.async_loader_queue_size = async_loader_queue_size
        self.debug_data_loader = debug_data_loader
        self.__epoch: _Epoch | None = None
        super().__init__(*args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        for batch in self.__prefetched() if self.async_loader_queue_size > 0 else self._iterate():
            yield self._process_batch(batch)

    def close_async_loader(self) -> None:
        """Stop the thread and drop what it has prefetched. The next loop starts a new epoch."""
        epoch, self.__epoch = self.__epoch, None
        if epoch is not None:
            epoch.close()

    def __prefetched(self) -> Iterator[Any]:
        if self.__epoch is None:
            if self.debug_data_loader:
                print(f"{type(self).__name__}: prefetching a new epoch", file=sys.stderr)
            self.__epoch = _Epoch(self._iterate, self.async_loader_queue_size)
        epoch = self.__epoch
        while self.__epoch is epoch:
            item = epoch.take()
            if not isinstance(item, _End):
                yield item
                continue
            self.close_async_loader()
            if item.error is not None:
                raise item.error


class _End(NamedTuple):
    error: BaseException | None


class _Epoch:
    """A thread that queues one epoch's batches, and then an `_End`.

    It does not run ahead into the next epoch, which may depend on a `set_epoch` still to come.
    """

    def __init__(self, iterate: Callable[[], Iterable[Any]], capacity: int) -> None:
        self._items: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._room = threading.Semaphore(capacity)
        self._closed = False
        self._thread = threading.Thread(target=self._fill, args=(iterate,), daemon=True)
        self._thread.start()

    def take(self) -> Any:
        item = self._items.get()
        self._room.release()
        return item

    def close(self) -> None:
        self._closed = True
        self._room.release()
        self._thread.join(_CLOSE_SECONDS)

    def _fill(self, iterate: Callable[[], Iterable[Any]]) -> None:
        try:
            for batch in iterate():
                self._room.acquire()
                if self._closed:
                    break
                self._items.put(batch)
        except BaseException as error:
            self._items.put(_End(error))
        else:
            self._items.put(_End(None))
