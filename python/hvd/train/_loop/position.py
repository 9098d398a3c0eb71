"""How far an unfinished epoch has come, and the way back there.

A loader's state cannot be saved: it lies in generators, and in its workers. But it follows from the
random state in which the epoch was *opened*. So a resumed run opens the epoch in that state again,
reads the batches that were done, and only then takes on the random state of the checkpoint.
Unlike a loader's own `state_dict`, that works for any iterable.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from hvd.train._checkpoint import randomness
from hvd.train._loop import data


class Unfinished(NamedTuple):
    """What all ranks know of the epoch. The fields' names are keys in checkpoints."""

    factor: float
    learning_rate: float | None
    training_loss: float  # so far
    is_trained: bool  # only its validation is left


Opening = dict[str, Any]
# A rank's own: the "opening", the state of the "pass" since, the data's "draws" from the global
# generators, the "switches" that were set since, the states of the "generators" that the training
# and validation data hold, and the checksum of the "next" batch.
Position = dict[str, Any]


def open_epoch(source: data.Data, epoch: int) -> tuple[Iterable[Any], Opening]:
    random, before = randomness.capture(source.generators()), source.state.generators()
    batches = source.of_epoch(epoch)
    return batches, {
        "random": random,
        "before": before,  # a function or set_epoch may draw from these
        **source.state.capture(),  # a function may give a loader that lasts from epoch to epoch
        "length": data.length(batches),
    }


def reopen_epoch(source: data.Data, epoch: int, opening: Opening) -> Iterable[Any]:
    randomness.restore(opening["random"], source.generators())
    if "before" in opening:  # which older checkpoints lack
        source.state.set_generators(opening["before"])
    batches = source.of_epoch(epoch)
    source.state.restore(batches, opening)
    return batches
