"""What a step with op=Sum leaves in `.grad`, which the next must not sum again.

The mean of means is the mean, so no other op needs this. What the program writes there after the
step is its own gradient, and does count once for each rank.
"""

from torch import Tensor

from hvd.torch._checksum import checksums


class SteppedSums:
    def __init__(self, sums: dict[int, Tensor], optimizer: object) -> None:
        self._sums, self._optimizer_id = sums, id(optimizer)
        self._marks: dict[int, object] = {}

    def mark(self, assigned: int | None = None) -> None:
        """Note what they are, before the program can change them."""
        self._marks = self._marks or self._current_marks()
        if assigned is not None:
            self._marks[assigned] = None

    def forget_changed(self, optimizer: object) -> None:
        """Unless another `optimizer` is to step on the same gradients, as they are now."""
        if self._marks and (optimizer is None or id(optimizer) == self._optimizer_id):
            for index, mark in self._current_marks().items():
                if mark != self._marks[index]:
                    del self._sums[index]

    def _current_marks(self) -> dict[int, object]:
        # Unlike `_version`, the checksum shows a change made through `.data`.
        sums = self._sums.values()
        marks = zip([each._version for each in sums], checksums(sums), strict=True)
        return dict(zip(self._sums, marks, strict=True))
