"""Exchanging a few plain values through a store that may hold an earlier attempt's keys.

Rank 0 names the meeting with a fresh token, so no key under that name is stale. Each other rank
brings a token of its own, and believes only a list that echoes it. A rank that was restarted in
mid-meeting finds its predecessor on the list, and has rank 0 call another. Values are JSON, signed
with the job's secret: the store may be open to strangers.

Cost of an exchange: a few requests from each rank, and n from rank 0, apart from polling.
"""

import hashlib
import hmac
import json
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from hvd._bootstrap import arrivals
from hvd._bootstrap.tcp.launches import Launch
from hvd._bootstrap.tcp.stores import Store
from hvd._common import Settings

_SIGNATURE_BYTES = 32


def board_key(generation: int, ranks: Sequence[int]) -> str:
    """The key that each of `ranks` uses first when they meet."""
    return f"hvd/{_board(generation, ranks)}"


def _board(generation: int, ranks: Sequence[int]) -> str:
    return f"{generation}/{hashlib.sha256(repr(list(ranks)).encode()).hexdigest()}"


class Superseded(Exception):
    """Some rank has been restarted. Meet again."""


class Rendezvous:
    """Among `ranks` of the launch. The first of them acts as rank 0."""

    def __init__(
        self, store: Store, launch: Launch, ranks: Sequence[int], settings: Settings
    ) -> None:
        self._store, self._launch, self._ranks, self._settings = store, launch, ranks, settings
        self._index = ranks.index(launch.rank)
        self._name = ""
        self._board = _board(launch.generation, ranks)  # which has the latest meeting's name
        self._wait(store.reach, lambda: self._unheard(0))

    def meet(self, value: object) -> list[Any]:
        """The first exchange: every rank's `value`."""
        token = secrets.token_hex(16)
        if self._index == 0:
            self._name = token
            self._set(self._board, token)
            return [value for _, value in self._collect("first", (token, value))]
        roster: list[Any] = []

        def is_on_roster() -> bool:
            if (name := self._get(self._board)) and name != self._name:
                self._name = name
                self._set(f"{name}/first/{self._index}", (token, value))
            roster[:] = self._get(f"{self._name}/first") or ()
            if roster and roster[self._index][0] != token:
                self._set(f"{self._name}/again", True)
                return False
            return bool(roster)

        self._wait(is_on_roster, lambda: "some rank" if self._name else self._unheard(0))
        return [value for _, value in roster]

    def exchange(self, value: object) -> list[Any]:
        """The second. It may raise Superseded."""
        if self._index == 0:
            return self._collect("second", value)
        self._set(f"{self._name}/second/{self._index}", value)
        values: list[Any] = []

        def is_complete() -> bool:
            values[:] = self._get(f"{self._name}/second") or ()
            if not values and self._get(self._board) != self._name:
                raise Superseded
            return bool(values)

        self._wait(is_complete, lambda: "some rank")
        return values

    def key(self) -> bytes:
        """Known only to those who met, or without a secret, to those who can read the store."""
        return hmac.digest(self._store.secret, self._name.encode(), "sha256")

    def _collect(self, topic: str, own: object) -> list[Any]:
        values = [own]

        def has_all() -> bool:
            while len(values) < len(self._ranks):
                if (value := self._get(f"{self._name}/{topic}/{len(values)}")) is None:
                    if self._get(f"{self._name}/again"):
                        raise Superseded
                    return False
                values.append(value)
            return True

        self._wait(has_all, lambda: self._unheard(len(values)))
        self._set(f"{self._name}/{topic}", values)
        return values

    def _unheard(self, index: int) -> str:
        return f"rank {self._ranks[index]} of a job with this size, store and secret"

    def _wait(self, is_over: Callable[[], object], late: arrivals.Late) -> None:
        def is_over_or_hopeless() -> bool:
            if is_over():
                return True
            self._launch.check()
            return False

        arrivals.wait(
            is_over_or_hopeless, self._launch.rank, late, self._settings, len(self._ranks)
        )

    def _set(self, key: str, value: object) -> None:
        text = json.dumps(value).encode()
        self._store.set(f"hvd/{key}", self._signature(key, text) + text)

    def _get(self, key: str) -> Any:
        """None unless the key has a value with our signature."""
        record = bytes(self._store.get(f"hvd/{key}"))
        signature, text = record[:_SIGNATURE_BYTES], record[_SIGNATURE_BYTES:]
        is_ours = hmac.compare_digest(signature, self._signature(key, text))
        return json.loads(text) if is_ours else None

    def _signature(self, key: str, text: bytes) -> bytes:
        return hmac.digest(self._store.secret, f"record {key}\0".encode() + text, "sha256")
