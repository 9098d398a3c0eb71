"""How far an epoch had got, and what is left for the `fit` that resumes it.

Commits name this module, so it keeps its path.
"""

from typing import NamedTuple


class Resumption(NamedTuple):
    left_out: int = 0  # the batches of the epoch that come before the data of this `fit`
    idle: int = 0  # the steps at its start that must not train
    discards: bool = True  # whether those steps use up their batches


class Progress(NamedTuple):
    done: int  # batches
    steps: int | None  # of the whole epoch, if known
    ranks: int
    first: bytes | None  # a digest of the epoch's first batch, if its data has no known length
    logs: dict[str, float]  # after the latest batch

    @staticmethod
    def of(batch: int) -> "Progress | None":
        """None between epochs. Of a plain number, which a script has set, little is known."""
        if isinstance(batch, BatchIndex):
            return batch.progress
        return Progress(int(batch) + 1, None, 0, None, {}) if batch else None

    def plan(self, steps: int | None, ranks: int, first: bytes | None = None) -> Resumption:
        """For a `fit` of `steps` on `ranks`, whose first batch has the digest `first`.

        A script that skips the batches that are done shows it by fewer steps, or else by another
        first batch. Without evidence that a batch is done, it is trained on.
        """
        if not (steps and self.steps):
            starts_over = first is not None and first == self.first
            return Resumption(idle=self.done) if starts_over else Resumption(self.done)
        if ranks != self.ranks:
            share = self.ranks / ranks  # of the old shard that a new one holds
            if steps == self.steps or abs(steps - self.steps * share) < max(share, 1):
                return Resumption(idle=self.done * steps // self.steps)
        elif 0 <= (left_out := self.steps - steps) <= self.done:
            # A stream that starts elsewhere has been moved on already, or is shuffled.
            has_moved = not left_out and first is not None and self.first not in (None, first)
            return Resumption(left_out, self.done - left_out, discards=not has_moved)
        return Resumption(self.done)


class BatchIndex(int):
    """The value of `state.batch`. So the rest travels with it, in any kind of state."""

    progress: Progress

    @classmethod
    def at(cls, progress: Progress) -> "BatchIndex":
        index = cls(progress.done - 1)
        index.progress = progress
        return index
