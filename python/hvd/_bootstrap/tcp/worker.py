"""A process of an elastic job over TCP, which takes a new place in each generation of the job.

It asks horovodrun for a PLACE, and names the last generation that it was in, or -1. That generation
is then over. The answer is empty until the next is settled, and then JSON: the `generation`, and
the `variables` that describe the place. A generation of null dismisses the worker.
"""

import functools
import json
import os
import time
from collections.abc import Callable
from typing import Any

from hvd._bootstrap.channel import Caller, Message
from hvd._common import launchers
from hvd.exceptions import PeerLostError


class Worker:
    def __init__(self, invited: str) -> None:
        self.generation = self._last = -1
        self._caller = Caller(invited)

    def await_place(self, meanwhile: Callable[[], None]) -> None:
        """Leave this generation for the next, or raise SystemExit. horovodrun limits the wait."""
        self._last, start = self.generation, time.monotonic()
        while (place := self._ask()) is None:
            meanwhile()
            time.sleep(min((time.monotonic() - start) / 16, 0.1))
        if place["generation"] is None:
            raise SystemExit(0)
        self.generation = place["generation"]
        os.environ.update(place["variables"])

    def check_place(self) -> None:
        """Raise if this generation has lost a member, who may never come to the rendezvous."""
        if (self._ask() or {}).get("generation") != self.generation:
            raise PeerLostError("init: a rank was lost while the job was forming.")

    def _ask(self) -> dict[str, Any] | None:
        answer = self._caller.ask(Message.PLACE, b"%d" % self._last)
        return json.loads(answer) if answer else None


@functools.cache
def this_worker() -> Worker | None:
    """None unless the job is elastic, and over TCP."""
    return Worker(os.environ[launchers.STORE]) if launchers.WORKER in os.environ else None
