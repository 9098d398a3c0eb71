"""Each collective as an input, and the answer that it must give."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from hvd import _runtime
from hvd._common import ops
from hvd.bench import _arrays

Array = npt.NDArray[Any]


class Kind(NamedTuple):
    reduces: bool = False
    rooted: bool = False
    in_shares: bool = False  # the array is in equal parts, one for each rank


COLLECTIVES = {
    "allreduce": Kind(reduces=True),
    "allgather": Kind(in_shares=True),
    "reducescatter": Kind(reduces=True, in_shares=True),
    "broadcast": Kind(rooted=True),
    "alltoall": Kind(in_shares=True),
    "reduce": Kind(reduces=True, rooted=True),
    "gather": Kind(rooted=True, in_shares=True),
    "scatter": Kind(rooted=True, in_shares=True),
    "sendrecv": Kind(),  # each rank to the next, all at once
    "barrier": Kind(),
}
BITWISE_OPS = {"band": ops.BitwiseAnd, "bor": ops.BitwiseOr, "bxor": ops.BitwiseXor}
OPS = {
    "sum": ops.Sum,
    "avg": ops.Average,
    "min": ops.Min,
    "max": ops.Max,
    "prod": ops.Product,
    "mulsum": ops.Sum,
    **BITWISE_OPS,
}
MULSUM_FACTOR = 2
_UFUNCS: dict[str, np.ufunc] = {
    "min": np.minimum,
    "max": np.maximum,
    "prod": np.multiply,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}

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
    offset: int = 0  # elements between the start of an allocation and the input

    @property
    def count(self) -> int:
        """The elements of a share, if there are shares, or else of the whole."""
        return self.requested_bytes // _arrays.item_bytes(self.dtype) // self._shares

    @property
    def elements(self) -> int:
        return self.count * self._shares

    @property
    def size(self) -> int:
        return self.elements * _arrays.item_bytes(self.dtype)

    @property
    def bus_factor(self) -> float:
        """The bytes that must cross the busiest rank's link, as a multiple of the size."""
        others = (_runtime.size() - 1) / _runtime.size()
        if self.collective == "allreduce":
            return 2 * others
        return others if COLLECTIVES[self.collective].in_shares else 1

    def input(self) -> Any:
        rank, length = _runtime.rank(), self.elements
        if self.collective in ("allgather", "gather"):
            length = self.count
        elif self.collective == "scatter" and rank != self.root:
            length = 0
        values = _repeated(self._pattern(rank), -self.offset, self.offset + length)
        array = _arrays.make(values, self.dtype, self.device)
        return array[self.offset :] if self.offset else array

    def count_wrong(self, result: Any) -> int:
        expected = self._expected()
        if expected is None:
            return int(result is not None)
        if result is None or (values := _arrays.read(result)).shape != expected.shape:
            return expected.size
        if self.op in ("sum", "mulsum", "avg") and "float16" in self.dtype:  # sums are rounded
            return int(np.count_nonzero(~np.isclose(values, expected, rtol=2**-6, atol=0)))
        return int(np.count_nonzero(values != expected))

    @property
    def _shares(self) -> int:
        return _runtime.size() if COLLECTIVES[self.collective].in_shares else 1

    def _pattern(self, rank: int) -> Array:
        """Zeros and ones, or for a product ones and minus ones, so that results are exact."""
        most = 127 if self.op in BITWISE_OPS else 1
        bits = np.random.default_rng(rank).integers(most + 1, size=_PERIOD)
        return (1 - 2 * bits if self.op == "prod" else bits).astype(_arrays.host_dtype(self.dtype))

    def _expected(self) -> Array | None:
        rank, size, collective = _runtime.rank(), _runtime.size(), self.collective
        if collective == "barrier" or (collective in ("reduce", "gather") and rank != self.root):
            return None
        start = rank * self.count if collective in ("alltoall", "reducescatter", "scatter") else 0
        if collective in ("allgather", "gather", "alltoall"):
            parts = [_repeated(self._pattern(source), start, self.count) for source in range(size)]
            return np.concatenate(parts)
        source = (rank - 1) % size if self.root is None else self.root
        whole = self._reduced(self.op) if self.op else self._pattern(source)
        return _repeated(whole, start, self.count)

    def _reduced(self, op: str) -> Array:
        size = _runtime.size()
        total: Array = functools.reduce(_UFUNCS.get(op, np.add), map(self._pattern, range(size)))
        if op == "avg":
            exact = total.dtype.kind != "f"
            return (total / size if exact else total * (1 / size)).astype(total.dtype)
        return total * MULSUM_FACTOR if op == "mulsum" else total


def _repeated(pattern: Array, start: int, length: int) -> Array:
    return np.tile(np.roll(pattern, -start), -(-length // _PERIOD))[:length]
