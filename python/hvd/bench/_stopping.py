"""Ending a sweep early, for a signal or for -T, with its results saved.

The first rank to exit ends the job. So only rank 0 acts on a signal, and saves within the handler,
while the others still wait for it. They only note theirs, and tell it after the row.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from hvd import _collectives
from hvd._common import ops

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# How long a signalled rank waits for rank 0. Shorter could cut off the drawing of a large plot;
# longer would leave someone waiting if rank 0 hangs.
_GRACE_SECONDS = 15


class Stopped(BaseException):
    pass


class Stopper:
    def __init__(self, timeout: int, save: Callable[[str], object] | None) -> None:
        """`save` is given the cause. Only rank 0 has one."""
        self._timeout, self._save = timeout, save
        self._number = 0
        self._is_deferring = self._is_listening = False

    @property
    def status(self) -> int:
        """To exit with, as a shell and `timeout` have it. 0 if nothing has happened."""
        return {0: 0, signal.SIGALRM: 124}.get(self._number, 128 + self._number)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as restore:
            self._is_listening = threading.current_thread() is threading.main_thread()
            if self._is_listening:
                # One that is ignored, as under nohup, stays so.
                heeded = [n for n in _ENDING if signal.getsignal(n) != signal.SIG_IGN]
                for number in heeded + [signal.SIGALRM] * bool(self._timeout):
                    restore.callback(signal.signal, number, signal.signal(number, self._on_signal))
            yield

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        if self._timeout and self._is_listening and not self._number:
            signal.alarm(self._timeout)
        try:
            yield
        finally:
            if self._timeout and (self._save or not self._number):  # else it is the grace
                signal.alarm(0)

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """For printing and saving, which a handler cannot do while they are under way."""
        self._is_deferring = True
        try:
            yield
        finally:
            self._is_deferring = False

    def stop_if_any_rank_must(self) -> None:
        """Collective."""
        if self._save and self._number:
            self._stop()
        self._number = _collectives.allreduce(self._number, op=ops.Max) or self._number
        if self._save and self._number:
            self._stop()

    def _on_signal(self, number: int, _: object) -> None:
        if self._number:  # such as one from the terminal, and the same from the launcher
            return
        self._number = number
        if self._save is None:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_GRACE_SECONDS)
        elif not self._is_deferring:
            self._stop()

    def _stop(self) -> None:
        assert self._save is not None
        is_timeout = self._number == signal.SIGALRM
        self._save(f"-T {self._timeout}" if is_timeout else signal.Signals(self._number).name)
        raise Stopped
