"""What an asynchronous call returns."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from hvd._c10d.futures import Promise
from hvd._c10d.tensors import Tensors
from hvd._c10d.untraced import untraced
from hvd.exceptions import HorovodInternalError

Finish = Callable[[Any], object]  # brings the engine's results into the caller's tensors


class Handle(Protocol):
    """`hvd._core.Work`, or something made of those."""

    def done(self) -> bool: ...
    def wait(self) -> Any: ...
    def then(self, callback: Callable[[Any], object], /) -> None: ...


@untraced
class Work(dist.Work):
    """A call in flight. It is *settled* once its results or its failure are with the caller.

    Whichever thread first needs that does it: one that waits, a later call, or the callbacks'.
    """

    def __init__(
        self, label: str, handle: Handle | None, tensors: Tensors, finish: Finish | None = None
    ) -> None:
        super().__init__()
        self.label = label
        self.failure: Exception | None = None
        self.is_heeded = False  # the caller has had the failure, or has a future that will
        self.settles_itself = False  # so a poll would only hurry it
        self.on_settled: Callable[[Work], object] | None = None
        self.patience: timedelta | None = None  # for a `wait` that names none
        self.source: Callable[[], int] | None = None
        self._handle = handle
        self._tensors = tensors
        self._finish = finish
        self._lock = threading.RLock()  # a signal handler may wait for it too
        self._stream = stream_of(tensors)
        self._copied: torch.cuda.Event | None = None
        self._promise: Promise | None = None

    @staticmethod
    def of_all(label: str, parts: "list[Work]") -> "Work":
        tensors = [tensor for part in parts for tensor in part._tensors]
        return Work(label, After(parts), tensors, lambda _: [part.result() for part in parts])

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout := timeout or self.patience:  # C++ passes zero for none
            self._poll(timeout.total_seconds())
        self.result()
        if self._promise is not None:
            self._promise.keep()
            self._promise.future.wait()
        return True

    def result(self) -> list[Tensor]:
        self.settle()
        if self.failure is not None:
            self.is_heeded = True
            raise self.failure
        return list(self._tensors)

    def get_future(self) -> "torch.futures.Future[list[Tensor]]":
        if self._promise is None:
            self.is_heeded = True
            self._promise = Promise(self._tensors, self.settle, self.result)
            will_be_awaited = self._promise.arrange(sys._getframe().f_back)
            self.when_settled(self._promise.keep, hurries=not will_be_awaited)
        return self._promise.future

    def is_completed(self) -> bool:
        handle = self._handle
        if handle is not None and not handle.done():
            return False
        self.settle()
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return self.failure if self.is_completed() else None

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def _source_rank(self) -> int:
        if self.source is None:
            raise RuntimeError(f"{self.label}: it has no source. Ask the work of a receive.")
        self.wait()
        return self.source()

    source_rank = _source_rank

    def settle(self) -> None:
        """Wait, and keep any failure. The current stream then follows the copies that were made."""
        if self._handle is not None:
            with self._lock:
                if self._handle is not None:
                    self._collect(self._handle)
        if self._copied is not None and self._stream is not None:
            torch.cuda.current_stream(self._stream.device).wait_event(self._copied)

    def when_settled(
        self, callback: Callable[[], object] = lambda: None, *, hurries: bool = True
    ) -> None:
        """Have it settled even if nobody waits, and then `callback` called."""

        def on_done(_: object) -> None:
            self.settle()
            callback()

        if (handle := self._handle) is None:
            callback()
            return
        self.settles_itself = True
        handle.then(on_done)
        if hurries:
            handle.done()

    def _collect(self, handle: Handle) -> None:
        try:
            with writing(self._tensors), on_stream(self._stream):
                results = handle.wait()
                if self._finish is not None:
                    self._finish(results)
        except Exception as failure:
            if not handle.done():
                raise  # from a signal handler
            self.failure = failure
        if self._handle is None:
            return  # a signal handler has done the rest
        if self._stream is not None:
            self._copied = self._stream.record_event()
        self._handle = self._finish = None
        if self.on_settled is not None:
            self.on_settled(self)

    def _poll(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for pause in pauses():
            if self.is_completed():
                return
            if time.monotonic() >= deadline:
                raise HorovodInternalError(
                    f"{self.label}: wait timed out after {seconds:g} s, and the call is still "
                    "pending. Wait again, or see that the other ranks make it."
                )
            time.sleep(pause)


class After:
    """A handle that is done only once some earlier work is settled too."""

    def __init__(self, earlier: Sequence[Work], handle: Handle | None = None) -> None:
        self._earlier = earlier
        self._handle = handle

    def done(self) -> bool:
        return (self._handle is None or self._handle.done()) and all(
            work.is_completed() for work in self._earlier
        )

    def wait(self) -> Any:
        for work in self._earlier:
            work.settle()
        return None if self._handle is None else self._handle.wait()

    def then(self, callback: Callable[[Any], object], /) -> None:
        for work in self._earlier:
            if not work.is_completed():
                work.when_settled(lambda: self.then(callback))
                return
        if self._handle is not None:
            self._handle.then(callback)
        else:
            callback(self)


def pauses() -> Iterator[float]:
    """Seconds to sleep between polls: short while an answer is likely, and then cheap."""
    pause = 20e-6
    while True:
        yield pause
        pause = min(pause * 1.2, 2e-3)


def stream_of(tensors: Tensors) -> "torch.cuda.Stream | None":
    for tensor in tensors:
        if tensor.is_cuda and tensor.device.type == "cuda":
            return torch.cuda.current_stream(tensor.device)
    return None


def on_stream(stream: "torch.cuda.Stream | None") -> AbstractContextManager[object]:
    return nullcontext() if stream is None else _on_stream(stream)


@contextmanager
def _on_stream(stream: "torch.cuda.Stream") -> Iterator[None]:
    # By itself, the second would return a new thread to GPU 0, and so open a context there.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


def writing(tensors: Tensors) -> AbstractContextManager[object]:
    """Modes belong to threads, and only in inference mode may its tensors be written."""
    for tensor in tensors:
        if tensor.is_inference():
            return torch.inference_mode()
    return nullcontext()
