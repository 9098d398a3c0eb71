"""One rank of compare.py: microseconds for each case. Also runs on Horovod's Python 3.9.

Usage: collectives_worker.py [--refused] [--busy] [--turns=SOCKET] KIND:COUNT... LIBRARY

For a collective, the count is the bytes of the whole float32 array, as in nccl-tests. `OTHER_KINDS`
has the rest. With `--turns`, the cases come from turns.py.
"""

from __future__ import annotations

import argparse
import json
import socket
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import conditions
import numpy as np
from libraries import Library, load

# A function and its two arguments. The timed loop adds nothing else to a call.
Work = tuple[Callable[[Any, Any], Any], Any, Any]


def collective(kind: str, library: Library, size: int) -> Work:
    """Checks the result once. The timed calls then sum zeros, which cannot overflow."""
    ranks, whole = library.size, size // 4
    share = whole // ranks
    array = np.full(share if kind == "allgather" else whole, library.rank + 1, np.float32)
    output = np.empty(share if kind == "reducescatter" else whole, np.float32)
    call, tensor, out = library.collectives[kind], library.wrap(array), library.wrap(output)
    result = np.asarray(call(tensor, out))
    if kind in ("allgather", "alltoall"):
        assert (result.reshape(ranks, share) == np.arange(1, ranks + 1)[:, None]).all()
    else:
        assert result.size == output.size
        assert (result == (1 if kind == "broadcast" else ranks * (ranks + 1) // 2)).all()
    array[:] = 0
    return call, tensor, out


def local_sum(library: Library, size: int) -> Work:
    """`a += b` on every rank at once: the least that an allreduce could do."""
    return np.ndarray.__iadd__, np.ones(size // 4, np.float32), np.full(size // 4, 0, np.float32)


def typed_allreduce(dtype: str, library: Library, size: int) -> Work:
    import torch

    tensor = torch.ones(size, dtype=torch.uint8).view(getattr(torch, dtype)).fill_(library.rank + 1)
    library.sum_in_place(tensor)
    assert (tensor == library.size * (library.size + 1) // 2).all()
    return library.collectives["allreduce"], tensor.zero_(), None


def many_tensors(size: int, library: Library, count: int) -> Work:
    """`count` asynchronous allreduces of `size` bytes, then a wait for each."""
    import torch

    import horovod.torch as api

    def reduce_all(tensors: list[Any], names: list[str]) -> None:
        handles = [api.allreduce_async_(x, None, names[i], api.Sum) for i, x in enumerate(tensors)]
        for handle in handles:
            api.synchronize(handle)

    tensors = [torch.full((size // 4,), float(i)) for i in range(count)]
    names = [f"tensor.{i}" for i in range(count)]
    reduce_all(tensors, names)
    assert all((x == i * library.size).all() for i, x in enumerate(tensors))
    return reduce_all, [x.zero_() for x in tensors], names


OTHER_KINDS = {
    "local": local_sum,
    "many": partial(many_tensors, 4 << 10),
    "many_of_16k": partial(many_tensors, 16 << 10),
    **{dtype: partial(typed_allreduce, dtype) for dtype in ("float32", "float16", "bfloat16")},
}


def microseconds(library: Library, case: str, batch_seconds: float) -> float:
    """The median of five batches of calls, each timed on its slowest rank."""
    kind, count = case.split(":")
    call, first, second = OTHER_KINDS.get(kind, partial(collective, kind))(library, int(count))

    def batch(calls: int) -> float:
        library.line_up()
        start = time.perf_counter()
        for _ in range(calls):
            call(first, second)
        seconds = np.zeros(library.size, np.float32)
        seconds[library.rank] = (time.perf_counter() - start) / calls
        library.sum_in_place(library.wrap(seconds))
        return float(seconds.max())

    calls = 3  # the first few calls fault pages in, and a library may try its algorithms on them
    for _ in range(2):
        calls = max(1, min(10_000, int(batch_seconds / batch(calls))))
    return statistics.median(batch(calls) for _ in range(5)) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--refused", action="store_true")
    parser.add_argument("--busy", action="store_true")
    parser.add_argument("--turns")
    parser.add_argument("words", nargs="+")
    options = parser.parse_args()
    *cases, name = options.words
    if options.refused:
        conditions.refuse_direct_access()
    library = load(name)
    if options.busy:
        conditions.occupy_cores(library)
    length = 0.2 if options.busy else 0.004  # on busy cores, many of the scheduler's slices
    if options.turns:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(options.turns)
            for line in connection.makefile():
                connection.sendall(b"%f\n" % microseconds(library, line, length))
        return
    times = {case: microseconds(library, case, max(length, 0.05)) for case in cases}
    if library.rank == 0:
        print(json.dumps(times))


if __name__ == "__main__":
    main()
