"""Each collective as a call to time, the answer that it must give, and MPI's own counterpart."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from hvd import _collectives, _runtime
from hvd._common import ops
from hvd.bench import _arrays

Array = npt.NDArray[Any]

COLLECTIVES = ("allreduce", "allgather", "reducescatter", "broadcast", "alltoall")
OPS = {"sum": ops.Sum, "avg": ops.Average, "min": ops.Min, "max": ops.Max, "prod": ops.Product}
_UFUNCS: dict[str, np.ufunc] = {"min": np.minimum, "max": np.maximum, "prod": np.multiply}

# Inputs repeat, so that any rank's can be had cheaply. The period is prime, so that a segment in
# the wrong place shows.
_PERIOD = 4099


@dataclass(frozen=True)
class Workload:
    """As in nccl-tests, the size is that of the whole array, of which a rank may hold a share."""

    collective: str
    dtype: str
    op: str | None
    root: int | None
    requested_bytes: int
    device: str

    @property
    def share(self) -> int:
        return self.requested_bytes // _arrays.item_bytes(self.dtype) // _runtime.size()

    @property
    def elements(self) -> int:
        if self.collective in ("allreduce", "broadcast"):
            return self.requested_bytes // _arrays.item_bytes(self.dtype)
        return self.share * _runtime.size()

    @property
    def bus_factor(self) -> float:
        """The bytes that must leave a rank, as a multiple of the size."""
        others = (_runtime.size() - 1) / _runtime.size()
        return {"allreduce": 2 * others, "broadcast": 1}.get(self.collective, others)

    def input(self) -> Any:
        length = self.share if self.collective == "allgather" else self.elements
        return _arrays.make(
            _repeated(self._pattern(_runtime.rank()), 0, length), self.dtype, self.device
        )

    def call(self, in_place: bool) -> Callable[[Any], Any] | None:
        """hvd's function of the input, or None if it has no such form."""
        function: Callable[..., Any] | None = getattr(
            _collectives, self.collective + "_" * in_place, None
        )
        if function is None or (self.op is None and self.root is None):
            return function
        if self.op is None:
            return functools.partial(function, root_rank=self.root)
        return functools.partial(function, op=OPS[self.op])

    def mpi_call(self) -> Callable[[Any], Any] | None:
        """The same by MPI, at its best: in place or into a ready buffer. None if it cannot."""
        from mpi4py import MPI

        if self.op == "avg" or self.dtype in ("float16", "bfloat16") or self.elements >= 1 << 31:
            return None
        comm, op = MPI.COMM_WORLD, getattr(MPI, (self.op or "sum").upper())
        out = np.empty(
            self.share if self.collective == "reducescatter" else self.elements, self.dtype
        )
        calls: dict[str, Callable[[Any], Any]] = {
            "allreduce": lambda x: comm.Allreduce(MPI.IN_PLACE, x, op),
            "allgather": lambda x: comm.Allgather(x, out),
            "reducescatter": lambda x: comm.Reduce_scatter_block(x, out, op),
            "broadcast": lambda x: comm.Bcast(x, self.root or 0),
            "alltoall": lambda x: comm.Alltoall(x, out),
        }
        return calls[self.collective]

    def count_wrong(self, result: Any) -> int:
        values, expected = _arrays.read(result), self._expected()
        if values.shape != expected.shape:
            return expected.size
        if self.op in ("sum", "avg") and "float16" in self.dtype:  # partial sums are rounded
            return int(np.count_nonzero(~np.isclose(values, expected, rtol=2**-6, atol=0)))
        return int(np.count_nonzero(values != expected))

    def _pattern(self, rank: int) -> Array:
        """Zeros and ones, or for a product ones and minus ones, so that results are exact."""
        bits = np.random.default_rng(rank).integers(2, size=_PERIOD)
        return (1 - 2 * bits if self.op == "prod" else bits).astype(_arrays.host_dtype(self.dtype))

    def _expected(self) -> Array:
        patterns = [self._pattern(rank) for rank in range(_runtime.size())]
        own_start = _runtime.rank() * self.share
        if self.root is not None:
            return _repeated(patterns[self.root], 0, self.elements)
        if self.op is None:
            start = own_start if self.collective == "alltoall" else 0
            return np.concatenate([_repeated(pattern, start, self.share) for pattern in patterns])
        total = functools.reduce(_UFUNCS.get(self.op, np.add), patterns)
        if self.op == "avg":
            exact = total.dtype.kind != "f"
            total = (total / _runtime.size() if exact else total * (1 / _runtime.size())).astype(
                total.dtype
            )
        if self.collective == "reducescatter":
            return _repeated(total, own_start, self.share)
        return _repeated(total, 0, self.elements)


def _repeated(pattern: Array, start: int, length: int) -> Array:
    return np.tile(np.roll(pattern, -start), -(-length // _PERIOD))[:length]
