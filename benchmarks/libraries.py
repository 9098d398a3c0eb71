"""hvd and its peers behind one interface, for the workers. Also runs on Horovod's Python 3.9."""

from __future__ import annotations

import atexit
import os
import socket
import tempfile
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# Takes a tensor, and an output that is ready for use. Returns what holds the result.
Collective = Callable[[Any, Any], Any]


class Library(NamedTuple):
    rank: int
    size: int
    wrap: Callable[[Any], Any]  # a NumPy array as the library's own, sharing its memory
    collectives: dict[str, Collective]

    def sum_in_place(self, tensor: Any) -> None:
        """For the benchmark's own sums, which must not evict the timed one from a cache."""
        self.collectives.get("untimed", self.collectives["allreduce"])(tensor, None)

    def line_up(self) -> None:
        self.sum_in_place(self.wrap(np.zeros(1, np.float32)))


def load(name: str) -> Library:
    if name == "hvd":
        return _hvd()
    if name == "hvd over TCP":
        _pose_as_torchrun()
        return _hvd()
    if name in ("Horovod", "hvd on torch"):
        return _horovod_api()
    backend = {"Gloo": "gloo", "hvd back end": "hvd"}.get(name)
    return _torch_distributed(backend) if backend else _mpi()


def _pose_as_torchrun() -> None:
    """So that hvd leaves MPI alone, though mpiexec has started it as it does the others."""
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    with socket.create_server(("", 0)) as free:
        host, port = comm.bcast((socket.gethostname(), free.getsockname()[1]))
    place = {"RANK": comm.rank, "WORLD_SIZE": comm.size, "MASTER_ADDR": host, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()}, TORCHELASTIC_RUN_ID="-")


def _hvd() -> Library:
    import hvd

    hvd.init()
    collectives = {
        "allreduce": lambda x, _: hvd.allreduce_(x, op=hvd.Sum),
        "allgather": lambda x, out: hvd.allgather(x, out=out),
        "reducescatter": lambda x, out: hvd.reducescatter(x, op=hvd.Sum, out=out),
        "broadcast": lambda x, _: hvd.broadcast_(x, 0),
        "alltoall": lambda x, out: hvd.alltoall(x, out=out),
    }
    return Library(hvd.rank(), hvd.size(), np.asarray, collectives)


def _horovod_api() -> Library:
    """It takes no output, and so allocates one in each call that is not in place."""
    import torch

    import horovod.torch as api

    api.init()
    name = "x"  # lets Horovod use its response cache
    collectives = {
        "allreduce": lambda x, _: api.allreduce_(x, name=name, op=api.Sum),
        "untimed": lambda x, _: api.allreduce_(x, name=f"untimed.{len(x)}", op=api.Sum),
        "allgather": lambda x, _: api.allgather(x, name),
        "reducescatter": lambda x, _: api.reducescatter(x, name, op=api.Sum),
        "broadcast": lambda x, _: api.broadcast_(x, 0, name),
        "alltoall": lambda x, _: api.alltoall(x, None, name),
    }
    return Library(api.rank(), api.size(), torch.from_numpy, collectives)


def _mpi() -> Library:
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    collectives = {
        "allreduce": lambda x, _: comm.Allreduce(MPI.IN_PLACE, x) or x,
        "allgather": lambda x, out: comm.Allgather(x, out) or out,
        "reducescatter": lambda x, out: comm.Reduce_scatter_block(x, out) or out,
        "broadcast": lambda x, _: comm.Bcast(x) or x,
        "alltoall": lambda x, out: comm.Alltoall(x, out) or out,
    }
    return Library(comm.rank, comm.size, np.asarray, collectives)


def _torch_distributed(backend: str) -> Library:
    import torch
    import torch.distributed as dist
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    path = comm.bcast(f"{tempfile.gettempdir()}/store-{uuid.uuid4()}")  # the store removes it
    dist.init_process_group(backend, f"file://{path}", rank=comm.rank, world_size=comm.size)
    atexit.register(dist.destroy_process_group)

    def parts(tensor: Any) -> Any:
        return list(tensor.chunk(comm.size)) if comm.rank == 0 else None

    def round_trip(tensor: Any, _: Any) -> Any:
        """Round the ring, from rank 0."""
        after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        steps = [(dist.recv, before), (dist.send, after)]
        for call, peer in steps if comm.rank else reversed(steps):
            call(tensor, peer)
        return tensor

    collectives = {
        "reduce": lambda x, _: dist.reduce(x, 0) or x,
        "gather": lambda x, out: dist.gather(x, parts(out), 0) or out,
        "scatter": lambda x, out: dist.scatter(out, parts(x), 0) or out,
        "send": round_trip,
        "allreduce": lambda x, _: dist.all_reduce(x) or x,
        "allgather": lambda x, out: dist.all_gather_into_tensor(out, x) or out,
        "reducescatter": lambda x, out: dist.reduce_scatter_tensor(out, x) or out,
        "broadcast": lambda x, _: dist.broadcast(x, 0) or x,
        "alltoall": lambda x, out: dist.all_to_all_single(out, x) or out,
    }
    return Library(comm.rank, comm.size, torch.from_numpy, collectives)
