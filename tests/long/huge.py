"""Collectives on more than 2^31 elements, in shared memory and by the transport. 7 GiB a rank."""

import os

import numpy as np

import hvd

# A prime period, so that a block that lands at a wrapped offset shows.
PATTERN = (np.arange(65_521) % 101).astype(np.uint8)
REPEATS = 2**31 // len(PATTERN) + 1


def assert_repeats(result, pattern):
    assert result.size == REPEATS * len(pattern) > 2**31
    assert all(np.array_equal(row, pattern) for row in result.reshape(REPEATS, -1))


def main():
    for algorithm in ("auto", "ring"):
        os.environ["HVD_ALGORITHM"] = algorithm
        hvd.init()
        rank, size = hvd.rank(), hvd.size()
        tensor = np.tile(PATTERN + rank, REPEATS)
        for member, block in enumerate(np.split(hvd.allgather(tensor), size)):
            assert_repeats(block, PATTERN + member)
        del block
        assert_repeats(hvd.broadcast(tensor, size - 1), PATTERN + size - 1)
        assert_repeats(hvd.allreduce_(tensor, op=hvd.Sum), sum(PATTERN + r for r in range(size)))
        if rank == 0:
            print(f"{algorithm}: allgather, broadcast and allreduce of {tensor.size:,} are right")
        hvd.shutdown()


if __name__ == "__main__":
    main()
