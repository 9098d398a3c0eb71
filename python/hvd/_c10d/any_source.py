"""Receiving from any rank. The engine pairs messages by peer, so a thread looks for a sender."""

import threading
import time
from collections.abc import Callable
from typing import Any

from hvd import _core
from hvd._c10d.work import Handle, pauses
from hvd._collectives import messages
from hvd.exceptions import HorovodInternalError, PeerLostError, StallError


class Search:
    """The handle of a receive, from before it has a sender."""

    def __init__(self, label: str, tag: int, seconds: float, start: Callable[[int], Handle]):
        self.label, self.tag, self.seconds, self.start = label, tag, seconds, start
        self.begun = time.monotonic()
        self.source = -1
        self._outcome: Handle | Exception | None = None
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[Any], object]] = []

    def done(self) -> bool:
        outcome = self._outcome
        return outcome is not None and (isinstance(outcome, Exception) or outcome.done())

    def wait(self) -> Any:
        self._ended.wait()
        assert self._outcome is not None
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome.wait()

    def then(self, callback: Callable[[Any], object], /) -> None:
        with self._lock:
            if (outcome := self._outcome) is None:
                self._callbacks.append(callback)
                return
        if isinstance(outcome, Exception):
            callback(self)
        else:
            outcome.then(callback)

    def end(self, outcome: Handle | Exception) -> None:
        with self._lock:
            self._outcome = outcome
        self._ended.set()
        while self._callbacks:
            self.then(self._callbacks.pop(0))


class Listener:
    """Serves searches, the oldest first. Its thread lives only while there are some."""

    def __init__(self, engine: _core.Engine, ranks: tuple[int, ...]) -> None:
        # Hold it to start a receive, which might take the message that a search has just seen.
        self.lock = threading.Lock()
        self._engine = engine
        self._ranks = ranks
        self._peers = [rank for rank in range(engine.size) if rank != engine.rank]
        self._searches: list[Search] = []
        self._pauses = pauses()
        self._thread: threading.Thread | None = None

    def add(self, search: Search) -> None:
        with self.lock:
            self._searches.append(search)
            self._pauses = pauses()
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="hvd recv", daemon=True)
                self._thread.start()

    def _serve(self) -> None:
        while True:
            with self.lock:
                if not self._searches:
                    self._thread = None
                    return
                ended = self._look()
            for search, outcome in ended:
                search.end(outcome)
            if not ended:
                time.sleep(next(self._pauses))

    def _look(self) -> list[tuple[Search, Handle | Exception]]:
        oldest = {search.tag: search for search in reversed(self._searches)}
        ended = []
        for search in oldest.values():
            try:
                outcome: Handle | Exception | None = self._try(search)
            except Exception as failure:
                outcome = failure
            if outcome is not None:
                self._searches.remove(search)
                self._pauses = pauses()
                ended.append((search, outcome))
        return ended

    def _try(self, search: Search) -> Handle | None:
        gone: list[HorovodInternalError] = []
        for peer in self._peers:
            try:
                if not messages.is_offered(self._engine, self._ranks[peer], search.tag):
                    continue
            except (PeerLostError, StallError) as failure:
                gone.append(failure)  # it may have sent all that it had, and left
                continue
            self._peers.remove(peer)
            self._peers.append(peer)  # so that no sender starves
            search.source = peer
            return search.start(peer)
        if gone and len(gone) == len(self._peers):
            raise gone[0]
        if time.monotonic() - search.begun > search.seconds:
            others = sorted(self._ranks[peer] for peer in self._peers)
            raise StallError(
                f"{search.label}: timed out after {search.seconds:g} s, as none of the ranks "
                f"{others} has sent with tag {search.tag}. Send it, or raise the group's timeout."
            )
        return None
