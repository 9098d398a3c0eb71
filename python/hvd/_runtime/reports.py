"""`report`: where the ranks' time in collectives has gone. Times are in seconds."""

from dataclasses import dataclass, field

import numpy as np

from hvd import _collectives, _core
from hvd._runtime.current import require_world


@dataclass(frozen=True)
class RankCost:
    rank: int
    host: str
    calls: int
    bytes: int  # of its inputs
    waiting: float  # blocked in a call that others had yet to make
    waited_for: float  # by the average other member, in the calls to which it came last
    transfer: float
    bus_bandwidth: float  # bytes a second on its link; 0 if only small tensors moved


@dataclass(frozen=True)
class TensorCost:
    """On the rank where it took longest."""

    name: str
    calls: int
    bytes: int
    waiting: float
    transfer: float


@dataclass(frozen=True)
class Report:
    """It prints as a table."""

    seconds: float
    stragglers: list[int]  # the ranks that keep the others waiting
    bus_bandwidth: float
    ranks: list[RankCost]
    tensors: list[TensorCost]  # the costliest first
    text: str = field(repr=False)

    def __str__(self) -> str:
        return self.text


def report(reset: bool = False) -> Report:
    """The same summary on every rank, since the first call or the last `reset`. Collective."""
    world = require_world("report")
    ledger = np.frombuffer(world.core.ledger(), np.uint8)
    lengths = _collectives.gather(np.array([len(ledger)]), 0, "hvd.report.lengths")
    ledgers = _collectives.gather(ledger, 0, "hvd.report.ledgers")
    summary = None
    if lengths is not None and ledgers is not None:
        summary = _core.summarize([bytes(one) for one in np.split(ledgers, lengths.cumsum()[:-1])])
    fields = _collectives.broadcast_object(summary, name="hvd.report")
    assert fields is not None
    if reset:
        world.core.reset_ledger()
    fields["ranks"] = [RankCost(**rank) for rank in fields["ranks"]]
    fields["tensors"] = [TensorCost(**tensor) for tensor in fields["tensors"]]
    return Report(**fields)
