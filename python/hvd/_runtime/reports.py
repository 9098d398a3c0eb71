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
    """Summarize where the time in collectives has gone, since the first one or the last `reset`.

    All ranks must call this, and get the same summary, which prints as a table. Its attributes are
    in seconds and bytes:

    - `seconds`: the length of the period.
    - `bus_bandwidth`: bytes a second during transfers, as `hvd-bench` reports under `busbw`.
    - `ranks`: for each, its `rank`, `host`, `calls`, `bytes` of input, `bus_bandwidth`, and three
      times: `waiting` for others to make a call, `waited_for` by the average other member when it
      came last, and `transfer`.
    - `tensors`: the five costliest, each as on the rank where it took longest, with `name`,
      `calls`, `bytes`, `waiting` and `transfer`. Unnamed tensors are listed by kind and size, as
      are names beyond the first 4,096.
    - `stragglers`: the ranks that keep the others waiting. Such a rank waits less than a quarter as
      long as the median member of some process set, and so costs that set over 5% of the period and
      over 50 ms. Each rank's longest wait is left out, so one slow start names nobody. Nor is a
      rank named that was itself held up, by another set or by a slow link.

    A collective in a TensorFlow graph counts as waiting until all ranks have made it. Waits under 2
    µs are not counted, and in a run of equal transfers under 20 µs only every 16th is timed.
    """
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
