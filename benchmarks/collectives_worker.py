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
    array = np.full(share if kind.endswith("gather") else whole, library.rank + 1, np.float32)
    output = np.empty(share if kind.endswith("scatter") else whole, np.float32)
    call, tensor, out = library.collectives[kind], library.wrap(array), library.wrap(output)
    result = np.asarray(call(tensor, out))
    assert result.size == output.size
    if kind in ("allgather", "alltoall", "gather"):
        is_right = result.reshape(ranks, share) == np.arange(1, ranks + 1)[:, None]
    else:
        is_right = result == (ranks * (ranks + 1) // 2 if "reduce" in kind else 1)
    assert is_right.all() or (library.rank > 0 and kind in ("reduce", "gather"))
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


def training_step(wrapper: str, library: Library, rows: int) -> Work:
    """A step of SGD on 4 layers of Linear(512, 512), with `rows` on each rank."""
    import torch
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model: Any = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))
    batches = torch.randn(library.size, rows, 512)
    bias = model[3].bias
    (expected,) = torch.autograd.grad(model(batches).square().mean(), bias)
    if wrapper == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        for module in (*model, model):
            fully_shard(module)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step(model: Any, batch: Any) -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    step(model, batches[library.rank])
    grad = list(model.parameters())[-1].grad
    torch.testing.assert_close(grad if wrapper == "ddp" else grad.full_tensor(), expected)
    return step, model, batches[library.rank]


OTHER_KINDS = {
    **{wrapper: partial(training_step, wrapper) for wrapper in ("ddp", "fsdp")},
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

    if kind in ("ddp", "fsdp"):
        batch_seconds = 0.2  # a step is long, and varies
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
