"""HVD_STALL_STACKS: a thread that answers for a rank which is busy outside hvd."""

import sys
import threading
import traceback
from itertools import islice
from types import FrameType

from hvd import _core

_PERIOD_SECONDS = 0.1  # a stall report waits 0.5 s for its answers
_MOST_FRAMES = 8


class StackTeller:
    def __init__(self, core: _core.World) -> None:
        self._core = core
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="hvd stacks", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopping.wait(_PERIOD_SECONDS):
            self._core.answer(_stacks().encode(errors="backslashreplace"))


def _stacks() -> str:
    """Without the threads' ids, so that ranks in the same place read alike and share a line."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # a cycle, which would keep all threads' variables alive
    return "".join(
        _stack(thread.name, frames[thread.ident])
        for thread in threading.enumerate()
        if thread.ident in frames
    )


def _stack(thread: str, innermost: FrameType) -> str:
    frames = islice(traceback.walk_stack(innermost), _MOST_FRAMES)
    return f"\n    thread {thread!r}, most recent call first:" + "".join(
        f"\n      File {frame.f_code.co_filename!r}, line {line}, in {frame.f_code.co_name}"
        for frame, line in frames
    )
