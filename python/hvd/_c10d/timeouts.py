"""A group's timeout, and those of single calls. The engine has one for all its requests."""

import threading
from datetime import timedelta

from hvd import _core
from hvd._c10d.options import seconds_of
from hvd._c10d.work import Work


class Timeouts:
    def __init__(self, engine: _core.Engine, default: timedelta) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._of_calls: dict[Work, timedelta] = {}
        self.set_default(default)

    def set_default(self, timeout: timedelta) -> None:
        with self._lock:
            self.default = timeout
            self._apply()

    def set_for(self, work: Work, timeout: timedelta, is_alone: bool) -> None:
        if timeout < self.default and not is_alone:
            work.patience = timeout  # the engine would apply it to the older work first
            return
        with self._lock:
            self._of_calls[work] = timeout
            self._apply()
        work.when_settled(lambda: self._forget(work))

    def _forget(self, work: Work) -> None:
        with self._lock:
            del self._of_calls[work]
            self._apply()

    def _apply(self) -> None:
        timeout = max(self._of_calls.values(), default=self.default)
        self._engine.set_timeout(seconds_of(timeout))
