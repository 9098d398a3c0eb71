"""A group's unsettled work, and which of it a new call must follow.

The engine fuses and reorders requests, while programs count on a group's calls running in order.
The difference shows only between calls that share memory, so only those are ordered.
"""

from typing import Literal, NamedTuple

from hvd._c10d.tensors import Span, Tensors, is_written_directly, overlap, spans
from hvd._c10d.work import Work

Kind = Literal["collective", "send", "receive"]


class _Use(NamedTuple):
    written: list[Span]
    touched: list[Span]  # written or read
    kind: Kind


class Pending:
    """Threads share it without a lock: each change is one operation on a dict."""

    def __init__(self) -> None:
        self.uses: dict[Work, _Use] = {}
        self.batch: list[Work] | None = None  # the work begun since coalescing did
        self._failed: Work | None = None
        self._to_check: list[Work] = []

    def add(self, work: Work, written: Tensors, read: Tensors, kind: Kind) -> None:
        outputs = spans(written)
        self.uses[work] = _Use(outputs, outputs + spans(read), kind)
        work.on_settled = self._remove
        if self.batch is not None:
            self.batch.append(work)
        if not all(map(is_written_directly, written)):
            work.when_settled()

    def in_the_way(self, written: Tensors, read: Tensors) -> list[Work]:
        """The work that touches what a new call writes, or writes what it reads."""
        self._release_some()
        outputs, inputs = spans(written), spans(read)
        return [
            work
            for work, use in self.uses.copy().items()
            if overlap(outputs, use.touched) or (inputs and overlap(inputs, use.written))
        ]

    def make_way(self, written: Tensors, read: Tensors) -> None:
        for work in self.in_the_way(written, read):
            work.settle()

    def of_kind(self, kind: Kind) -> list[Work]:
        return [work for work, use in self.uses.copy().items() if use.kind == kind]

    def raise_unheeded(self, _: object = None) -> None:
        """Raise the failure of a collective for which nobody has waited, once."""
        failed, self._failed = self._failed, None
        if failed is not None and not failed.is_heeded:
            failed.result()

    def _remove(self, work: Work) -> None:
        is_first = self._failed is None or self._failed.is_heeded
        if self.uses.pop(work).kind == "collective" and work.failure is not None and is_first:
            self._failed = work
        if not self.uses:
            self._to_check = []

    def _release_some(self) -> None:
        """Nobody need wait for work. Two checks for each call keep ahead, at a constant cost."""
        if not self._to_check:
            self._to_check = list(self.uses.copy())
        for work in self._to_check[:2]:
            if not work.settles_itself:
                work.is_completed()
        del self._to_check[:2]
