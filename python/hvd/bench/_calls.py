"""Each workload as a function to time: hvd's, and MPI's own counterpart."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hvd import _collectives, _runtime
from hvd.bench._workloads import MULSUM_FACTOR, OPS, Workload

Call = Callable[[Any], Any]


def has_in_place(collective: str) -> bool:
    return hasattr(_collectives, f"{collective}_")


def single(workload: Workload, in_place: bool) -> Call | None:
    """hvd's function of the input, or None if it has no such form."""
    if in_place and not has_in_place(workload.collective):
        return None
    if workload.collective == "barrier":
        return lambda _: _collectives.barrier()
    if workload.collective == "sendrecv":
        exchange = _exchange(workload, 1)
        return lambda tensor: exchange([tensor])[0]
    return _bound(workload, "_" * in_place)


def together(workload: Workload, in_place: bool, count: int) -> Call:
    """A function of `count` inputs that starts all their calls before it waits for any."""
    if workload.collective == "sendrecv":
        return _exchange(workload, count)
    start = _bound(workload, "_async" + "_" * in_place)

    def call(tensors: Sequence[Any]) -> list[Any]:
        handles = [start(tensor) for tensor in tensors]
        results = [_collectives.synchronize(handle) for handle in handles]
        return [rows for rows, _ in results] if workload.collective == "alltoall" else results

    return call


def by_mpi(workload: Workload) -> Call | None:
    """The same by MPI, at its best: in place or into a ready buffer. None if it cannot."""
    from mpi4py import MPI

    if workload.op in ("avg", "mulsum") or "float16" in workload.dtype:
        return None
    if workload.elements >= 1 << 31:
        return None
    comm, op = MPI.COMM_WORLD, getattr(MPI, (workload.op or "sum").upper())
    root, (after, before) = workload.root or 0, _neighbours()
    is_root, gets_share = comm.rank == root, workload.collective in ("reducescatter", "scatter")
    out = np.empty(workload.count if gets_share else workload.elements, workload.dtype)
    calls: dict[str, Call] = {
        "allreduce": lambda x: comm.Allreduce(MPI.IN_PLACE, x, op),
        "allgather": lambda x: comm.Allgather(x, out),
        "reducescatter": lambda x: comm.Reduce_scatter_block(x, out, op),
        "broadcast": lambda x: comm.Bcast(x, root),
        "alltoall": lambda x: comm.Alltoall(x, out),
        "reduce": lambda x: comm.Reduce(x, out if is_root else None, op, root),
        "gather": lambda x: comm.Gather(x, out if is_root else None, root),
        "scatter": lambda x: comm.Scatter(x if is_root else None, out, root),
        "sendrecv": lambda x: comm.Sendrecv(x, after, 0, out, before, 0),
        "barrier": lambda _: comm.Barrier(),
    }
    return calls[workload.collective]


def _bound(workload: Workload, suffix: str) -> Call:
    function: Callable[..., Any] = getattr(_collectives, workload.collective + suffix)
    arguments: dict[str, int] = {}
    if workload.root is not None:
        arguments["root_rank"] = workload.root
    if workload.op is not None:
        arguments["op"] = OPS[workload.op]
    if workload.op == "mulsum":
        arguments["prescale_factor"] = MULSUM_FACTOR
    return functools.partial(function, **arguments) if arguments else function


def _exchange(workload: Workload, count: int) -> Callable[[Sequence[Any]], list[Any]]:
    after, before = _neighbours()
    buffers = [workload.input() for _ in range(count)]

    def call(tensors: Sequence[Any]) -> list[Any]:
        sends = [_collectives.send_async(tensor, after) for tensor in tensors]
        receives = [_collectives.recv_async(buffer, before) for buffer in buffers]
        _collectives.poll(sends[0])  # or they would be held back while this rank receives
        for handle in (*receives, *sends):
            _collectives.synchronize(handle)
        return buffers

    return call


def _neighbours() -> tuple[int, int]:
    rank, size = _runtime.rank(), _runtime.size()
    return (rank + 1) % size, (rank - 1) % size
