"""Putting off a SIGTERM until `fit` has saved, in this process and in its loaders' workers."""

import contextlib
import ctypes
import functools
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader

from hvd import _collectives
from hvd._bootstrap import this_worker
from hvd._common import explain, ops
from hvd.exceptions import HorovodInternalError, PeerLostError


class Terminated(BaseException):
    """Some rank has had a SIGTERM. All ranks raise this at the same point."""


class Termination:
    def __init__(self) -> None:
        self.is_pending = False  # this rank has had the signal
        self._process = os.getpid()
        self._earlier: Any = None  # the handler, while this one stands in for it
        self._init_functions: WeakKeyDictionary[DataLoader[Any], Any] = WeakKeyDictionary()

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """All ranks end if the block raises Terminated, or if any has a signal left over."""
        try:
            with self._catching():
                yield
            self.end_if_signalled()
            return
        except Terminated:
            pass
        except BaseException:
            if not self.is_pending:
                raise
            traceback.print_exc()  # a script that caught it would outlive the signal
            _end(together=False)
        if this_worker() and not self.is_pending:
            # An elastic job outlives a rank, and would exclude this host if this one died too.
            _collectives.barrier()
            problem = "another rank is ending at SIGTERM. Call fit again to resume without it."
            raise PeerLostError(explain("fit", problem))
        _end(together=True)

    def end_if_signalled(self) -> None:
        """Outside a pass, when there is nothing to save. Cost: one small allreduce."""
        if _collectives.allreduce(int(self.is_pending), name="fit.ends", op=ops.Max):
            raise Terminated

    def spare(self, loaders: Iterable[DataLoader[Any]]) -> None:
        """Have the workers that these start outlast the signal, since the step needs batches."""
        for loader in loaders if self._earlier is not None else ():
            if loader.num_workers and loader not in self._init_functions:
                self._init_functions[loader] = own = loader.worker_init_fn
                loader.worker_init_fn = functools.partial(_start_worker, _is_deferring(), own)

    @contextlib.contextmanager
    def _catching(self) -> Iterator[None]:
        # None is a handler that was not set from Python, and so could not be put back.
        if not _is_main_thread() or signal.getsignal(signal.SIGTERM) in (signal.SIG_IGN, None):
            yield
            return
        _is_deferring().value = True
        self._earlier = signal.signal(signal.SIGTERM, self._note)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGTERM) == self._note:  # or a callback has set its own
                signal.signal(signal.SIGTERM, self._earlier)
            _is_deferring().value = False
            for loader, own in self._init_functions.items():
                loader.worker_init_fn = own

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._process:
            self.is_pending = True
        else:  # a forked child, such as a pool's, which its parent ends by this signal
            signal.signal(number, self._earlier)
            signal.raise_signal(number)


def _end(*, together: bool) -> NoReturn:
    """Call the script's own handler, and unless that raises, die of the signal."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        if callable(handler) and _is_main_thread():
            handler(signal.SIGTERM, sys._getframe())
    finally:
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(AttributeError, OSError, ValueError):  # None, or closed
                stream.flush()
        if together:  # a launcher kills the other ranks as soon as one has died
            with contextlib.suppress(HorovodInternalError):
                _collectives.barrier()
    if _is_main_thread():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)
    raise SystemExit(128 + signal.SIGTERM)  # a container's first process does not die of it


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@functools.cache
def _is_deferring() -> Any:
    """In memory that workers share. Persistent ones outlast a call of `fit`."""
    return multiprocessing.RawValue(ctypes.c_bool)


def _start_worker(is_deferring: Any, own: Callable[[int], None] | None, worker: int) -> None:
    def leave(number: int, frame: FrameType | None) -> None:
        if not is_deferring.value:  # Python ends its workers by this signal when it exits
            os._exit(0)

    signal.signal(signal.SIGTERM, leave)
    if own is not None:
        own(worker)
