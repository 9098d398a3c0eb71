"""Runs every kernel on a real GPU, for compute-sanitizer to watch. See check.sh."""

import cupy
import numpy as np
import torch

import hvd
from tests.gpu.backends import Backend
from tests.harness import cases


def body(gpu):
    cupy.cuda.set_allocator(None)  # in a pool, an overrun would land in the next array
    rng = np.random.default_rng(0)
    for dtype in cases.REDUCIBLE:
        for op in (hvd.Sum, hvd.Product):
            hvd.allreduce(gpu.scattered(rng, np.ones(20_001, dtype)), op=op).get()
    hvd.allreduce(torch.ones(20_001, dtype=torch.bfloat16, device="cuda"))  # CuPy has none
    cases.check_many(0, batches=4, wrap=gpu.scattered, unwrap=cupy.asnumpy)


if __name__ == "__main__":
    hvd.init()
    Backend(None).run(body)
    hvd.shutdown()
