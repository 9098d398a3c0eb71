"""One of two ranks of compare.py: some collectives' microseconds, beside their cores' distance."""

import json
import mmap
import os
import tempfile
import time

from collectives_worker import microseconds
from libraries import load

import hvd

CASES = {
    "allreduce, 4 KiB": f"allreduce:{4 << 10}",
    "allreduce, 1 MiB": f"allreduce:{1 << 20}",
    "broadcast, 1 MiB": f"broadcast:{1 << 20}",
}


def round_trip_microseconds(trips: int = 5000) -> float:
    """Of a count passed back and forth in shared memory. No library takes part."""
    with tempfile.TemporaryFile() as own:
        own.truncate(mmap.PAGESIZE)
        with open(hvd.broadcast_object(f"/proc/{os.getpid()}/fd/{own.fileno()}"), "r+b") as first:
            count = memoryview(mmap.mmap(first.fileno(), 0)).cast("q")
        hvd.barrier()
    start = time.perf_counter()
    for turn in range(hvd.rank(), 2 * trips, 2):
        while count[0] != turn:
            pass
        count[0] = turn + 1
    return (time.perf_counter() - start) / trips * 1e6


if __name__ == "__main__":
    library = load("hvd")
    times = {title: microseconds(library, case, 0.002) for title, case in CASES.items()}
    times = {"A cache line there and back": round_trip_microseconds(), **times}
    if library.rank == 0:
        print(json.dumps(times))
