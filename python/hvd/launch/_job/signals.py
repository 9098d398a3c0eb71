"""The signals that horovodrun handles."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from hvd.launch._rank import ENDING_SIGNALS, USER_SIGNALS

# `timeout` signals a process and then its group. That is one request, not an impatient second.
ECHO_SECONDS = 0.5


class Interrupted(BaseException):
    """What KeyboardInterrupt is to Ctrl-C, for every signal that ends a job."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class Interrupter:
    """A handler for when no rank is running."""

    def __init__(self) -> None:
        self._raised_at = -math.inf

    def __call__(self, number: int, _: object) -> None:
        if number in ENDING_SIGNALS and time.monotonic() - self._raised_at > ECHO_SECONDS:
            self._raised_at = time.monotonic()
            raise Interrupted(number)


@contextlib.contextmanager
def handled(
    handler: Callable[[int, object], None], numbers: Sequence[int] = ENDING_SIGNALS + USER_SIGNALS
) -> Iterator[None]:
    """Within this, and in the main thread, `handler` gets the signals that are not ignored."""
    with contextlib.ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    handlers.callback(signal.signal, number, signal.signal(number, handler))
        yield


def for_job(owns_process: bool) -> list[int]:
    """Those that concern a running job. A program that calls `run` keeps any that it handles."""
    numbers = [*ENDING_SIGNALS, signal.SIGTSTP, signal.SIGCONT]
    if owns_process:
        return [*numbers, *USER_SIGNALS]
    return [
        n for n in numbers if signal.getsignal(n) in (signal.SIG_DFL, signal.default_int_handler)
    ]
