"""Mixed operations from several threads over overlapping process sets, each result checked.

Usage: horovodrun -np 4 python soak.py [operations]. An operation counts once, whatever its ranks.
"""

import ctypes
import random
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import hvd

# What an allocator may keep after a rare large batch. A leak of 20 bytes an operation exceeds it.
MOST_GROWTH_MIB = 8
STAGES = 10


def start(kind, rows, root, name, process_set, salt):
    """A handle, and the result that it should have."""
    members = process_set.ranks
    size, rank = len(members), process_set.rank()
    where = {"name": name, "process_set": process_set}

    def given(member, length=rows):
        return np.arange(length, dtype=np.int32) + salt * (member + 1)

    if kind == "broadcast":
        return hvd.broadcast_async(given(rank), members[root], **where), given(root)
    if kind == "allgather":
        blocks = [given(member, rows + member) for member in range(size)]
        return hvd.allgather_async(blocks[rank], **where), np.concatenate(blocks)
    if kind == "alltoall":
        blocks = [given(member, rows * size) for member in range(size)]
        mine = [block[rank * rows : (rank + 1) * rows] for block in blocks]
        return hvd.alltoall_async(blocks[rank], **where), np.concatenate(mine)
    total = sum(map(given, range(size)))
    if kind == "reducescatter":
        handle = hvd.reducescatter_async(given(rank), op=hvd.Sum, **where)
        return handle, np.array_split(total, size)[rank]
    return hvd.allreduce_async_(given(rank), op=hvd.Sum, **where), total


def work(thread, process_set, operations, stage):
    common, own = random.Random(f"{thread} {stage}"), random.Random(f"{stage} {hvd.rank()}")
    kinds = ["allreduce"] * 3 + ["allgather", "alltoall", "broadcast", "reducescatter"]
    while operations > 0:
        batch = [
            {
                "kind": common.choice(kinds),
                "rows": common.randrange(100_000 if common.random() < 0.003 else 300),
                "root": common.randrange(process_set.size()),
                "name": f"{thread}.{stage}.{operations - index}",
                "salt": common.randrange(1000),
            }
            for index in range(min(operations, common.randint(1, 40)))
        ]
        operations -= len(batch)
        if common.random() < 0.5:
            own.shuffle(batch)
        pending = []
        for call in batch:
            if own.random() < 0.002:
                time.sleep(own.random() / 200)
            pending.append((call, *start(process_set=process_set, **call)))
        for call, handle, expected in pending:
            result = hvd.synchronize(handle)
            result = result[0] if isinstance(result, tuple) else result
            assert np.array_equal(result, expected), call


def resident_mib():
    ctypes.CDLL(None).malloc_trim(0)  # each thread's arena keeps megabytes that have been freed
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def main(operations=1_000_000):
    hvd.init()
    everyone = list(range(hvd.size()))
    subsets = map(hvd.add_process_set, (everyone[1:], everyone[:-1], [0, everyone[-1]]))
    sets = [hvd.global_process_set, hvd.global_process_set, *subsets]
    share = operations // (STAGES * len(sets))
    memory = []
    with ThreadPoolExecutor(len(sets)) as threads:
        for stage in range(STAGES):
            mine = [(thread, s) for thread, s in enumerate(sets) if s.included()]
            for future in [threads.submit(work, *job, share, stage) for job in mine]:
                future.result()
            memory.append(hvd.allreduce(resident_mib(), op=hvd.Max))
            if hvd.rank() == 0:
                done = (stage + 1) * share * len(sets)
                print(f"{done:,} operations right; {memory[-1]:.1f} MiB resident", flush=True)
    assert memory[-1] - memory[2] < MOST_GROWTH_MIB


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
