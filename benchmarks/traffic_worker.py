"""One rank of compare.py: what an allreduce sends, at the rank or the link that sends most.

Usage: traffic_worker.py round|INTERFACE hvd
"""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import hvd


def per_allreduce(size: int, calls: int, counters: Callable[[], Sequence[int]]) -> list[float]:
    tensor = np.zeros(size, np.uint8)
    hvd.allreduce_(tensor, name="layer.weight", op=hvd.Sum)
    hvd.barrier()
    before = np.array(counters())
    for _ in range(calls):
        hvd.allreduce_(tensor, name="layer.weight", op=hvd.Sum)
    return list(hvd.allreduce((np.array(counters()) - before) / calls, op=hvd.Max))


def main() -> None:
    hvd.init()
    if sys.argv[1] == "round":
        engine = hvd.global_process_set._engine
        sent = per_allreduce(
            64 << 10,
            10,
            lambda: [engine.counters[name] for name in ("round_messages", "round_bytes")],
        )
        figures = dict(zip(("Messages", "Bytes"), sent, strict=True))
    else:
        counter, size = Path("/sys/class/net", sys.argv[1], "statistics/tx_bytes"), 32 << 20
        (sent,) = per_allreduce(size, 10, lambda: [int(counter.read_text())])
        figures = {"Sent, as a multiple of the tensor": sent / size}
    if hvd.rank() == 0:
        print(json.dumps(figures))


if __name__ == "__main__":
    main()
