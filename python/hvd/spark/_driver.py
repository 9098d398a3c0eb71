"""The driver's view of a running job: its store, its output, and what has become of each rank."""

import contextlib
import math
import pickle
import queue
import signal
import time
from collections.abc import Callable
from typing import Any

from hvd import _executors
from hvd._bootstrap import Bytes, Message, Table
from hvd.spark._process import Lines
from hvd.spark._stage import Stage

_POLL_SECONDS = 0.05
# How long the tasks get to end their ranks, before that is left to Spark.
_STOP_SECONDS = 3.0


class Driver:
    """`answer` runs on the server's threads, and leaves all that it hears to the caller's."""

    def __init__(self, size: int, task: bytes, show: Callable[[int, Lines], None]) -> None:
        self._size, self._task, self._show = size, task, show
        self._store = Table()
        self._heard: queue.SimpleQueue[tuple[Message, int, bytearray]] = queue.SimpleQueue()
        self._is_stopping = False
        self._hosts: dict[int, str] = {}  # of the ranks that have started
        self._statuses: dict[int, int] = {}
        self._results: dict[int, bytearray] = {}
        self._failures: dict[int, str] = {}  # in order of arrival, with a traceback if there is one

    def answer(self, message: Message, rank: int, body: bytearray) -> Bytes:
        if message in (Message.SET, Message.GET):
            return self._store.answer(message, rank, body)
        if message is Message.TASK:
            return self._task
        self._heard.put((message, rank, body))
        return b"stop" if self._is_stopping else b""

    def follow(self, stage: Stage, start_deadline: float) -> list[Any]:
        """The results in rank order. However this ends, the ranks have ended too."""
        try:
            self._await_outcome(stage, start_deadline)
        finally:
            self._stop(stage)
        return [pickle.loads(self._results.pop(rank)) for rank in range(self._size)]

    def _await_outcome(self, stage: Stage, start_deadline: float) -> None:
        deadline = math.inf
        while stage.is_running() and time.monotonic() < deadline:
            self._listen()
            if self._failures:
                deadline = min(deadline, time.monotonic() + _executors.CAUSE_SECONDS)
                if self._cause() in self._statuses:
                    break
            elif len(self._hosts) < self._size and time.monotonic() > start_deadline:
                raise TimeoutError(
                    f"Timed out waiting for Spark to start num_proc={self._size} tasks at once: "
                    f"{len(self._hosts)} have reached the driver. Free the slots that other jobs "
                    "hold, or raise start_timeout."
                )
        self._listen()
        if (rank := self._cause()) is None and stage.error is not None:
            # A rank that went with its task has said nothing, but an echo names it.
            echo = next((f"\n{trace}" for trace in self._failures.values()), "")
            raise RuntimeError(f"run: the Spark job failed. {stage.error}{echo}")
        if self._failures:
            raise RuntimeError(self._describe(next(iter(self._failures)) if rank is None else rank))

    def _stop(self, stage: Stage) -> None:
        try:
            stage.cancel()
        finally:
            self._is_stopping = True
        deadline = time.monotonic() + _STOP_SECONDS
        while self._hosts.keys() - self._statuses.keys() and time.monotonic() < deadline:
            self._listen()

    def _listen(self) -> None:
        """Take in what has arrived by now, or else wait a moment for more."""
        with contextlib.suppress(queue.Empty):
            for _ in range(max(self._heard.qsize(), 1)):
                self._note(*self._heard.get(timeout=_POLL_SECONDS))

    def _note(self, message: Message, rank: int, body: bytearray) -> None:
        if message is Message.RESULT:
            self._results[rank] = body
        elif message is Message.FAILURE:
            self._failures[rank] = body.decode()
        else:
            self._hosts[rank], lines, status = pickle.loads(body)
            if status is not None:
                self._statuses[rank] = status
                if status != 0 or rank not in self._results:
                    self._failures.setdefault(rank, "")
            self._show(rank, lines)

    def _cause(self) -> int | None:
        """The first rank to have failed by itself."""
        failures = self._failures.items()
        return next((rank for rank, trace in failures if not _executors.is_secondary(trace)), None)

    def _describe(self, rank: int) -> str:
        status = self._statuses.get(rank)
        if status is None:
            ending = "failed"
        elif status == 0:
            ending = "exited without a result. Return from the function, rather than exit"
        elif status < 0:
            ending = f"failed with exit code {128 - status} ({signal.strsignal(-status)})"
        else:
            ending = f"failed with exit code {status}"
        host = f" on {self._hosts[rank]}" if rank in self._hosts else ""
        return f"run: rank {rank}{host} {ending}.\n\n{self._failures[rank]}".rstrip()
