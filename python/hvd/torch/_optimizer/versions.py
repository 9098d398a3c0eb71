"""Keeps the replicas equal, whatever each rank's program does to the reduced gradients."""

import math
from collections.abc import Iterable
from typing import Final, NamedTuple

import torch
from torch import Tensor

from hvd import _runtime
from hvd._common import ops
from hvd.torch._checksum import checksums, joint_checksum
from hvd.torch._optimizer.agreement import Agreement
from hvd.torch._optimizer.gradients import Gradients
from hvd.torch._optimizer.options import bad_argument
from hvd.torch._optimizer.reduction import Reduction, wide_norm

# Ranks whose CPUs or thread counts differ clip by norms that differ, but by less than this.
_ROUNDING: Final = 1e-4


class Versions:
    def __init__(self, gradients: Gradients, agreement: Agreement, reduction: Reduction) -> None:
        self._gradients, self._agreement, self._reduction = gradients, agreement, reduction
        self.clear()

    def clear(self) -> None:
        self.has_added = False  # to the last round in which any rank did
        self.has_looked = False  # since that round
        self.were_synchronized = False  # by the program, after which Horovod averages the versions

    def check_additions(self, indices: list[int]) -> None:
        """Before more is added to these gradients, which have been read."""
        is_sum = self._reduction.op in (ops.Sum, ops.Average)
        if not (is_sum or self.were_synchronized) and self._agreement.on_any(bool(indices)):
            problem = (
                f"with op={ops.NAMES[self._reduction.op]}, no pass can be added to a gradient that "
                "has been read. Read .grad after the last pass."
            )
            raise bad_argument(problem, AssertionError)
        self.even_out(indices)

    def even_out(self, indices: Iterable[int]) -> None:
        """Take the mean of the versions that differ, or raise if that may not be what was meant.

        A rank that has neither added nor looked takes the others' version.

        Cost: a pass over the gradients and a tiny allreduce, unless they differ.
        """
        gradients, agreement = self._gradients, self._agreement
        grads = {index: gradients.reduced[index] for index in indices}
        if agreement.is_same(joint_checksum(grads.values())):
            return
        found = dict(zip(grads, checksums(grads.values()), strict=True))
        everyone = agreement.gather((_runtime.rank(), self.has_looked or self.has_added, found))
        theirs = {rank: each for rank, _, each in everyone}
        voters = [rank for rank, has_a_say, _ in everyone if has_a_say] or list(theirs)
        common = sorted(set(grads).intersection(*theirs.values()))
        differing = [i for i in common if len({each[i] for each in theirs.values()}) > 1]

        votes = _runtime.rank() in voters
        # These are aliases, so the reduction takes copies.
        own = [grads[index].detach() if votes else None for index in differing]
        mean = Reduction(self._reduction.process_set, ops.Sum, postscale=1 / len(voters))
        name, params = f"{gradients.names[0]}.mean", [gradients.params[i] for i in differing]
        results = mean.run(own, params, mean.agree(own, name), name)
        means = dict(zip(differing, results, strict=True))
        # In a sum, nothing tells what a rank has added by hand from what all have.
        if not self.were_synchronized or self._reduction.op == ops.Sum:
            measures = {i: _measure(grads[i], means[i]) for i in differing if votes}
            reports = dict(agreement.gather((_runtime.rank(), measures)))
            for index in differing:
                _check_alike(gradients.names[index], {r: reports[r][index] for r in voters})
        for index, result in means.items():
            gradients.put(index, result)


class _Measure(NamedTuple):
    norm: float
    is_apart: bool  # from the mean of the versions, by more than rounding


def _measure(version: Tensor, mean: Tensor) -> _Measure:
    norm, rounding = float(wide_norm(version)), max(_ROUNDING, 4 * torch.finfo(version.dtype).eps)
    gap = mean - version if version.is_sparse else version - mean  # torch wants a dense one first
    return _Measure(norm, float(wide_norm(gap)) > rounding * norm)


def _check_alike(name: str, measures: dict[int, _Measure]) -> None:
    (first, (expected, _)), *others = measures.items()
    differences = [
        f"has the norm {expected:.4g} on rank {first} but {norm:.4g} on rank {rank}"
        for rank, (norm, _) in others
        if repr(norm) != repr(expected) and not math.isclose(norm, expected, rel_tol=_ROUNDING)
    ] or [
        f"on rank {rank} has other values than on some other rank"
        for rank, measure in measures.items()
        if measure.is_apart
    ]
    if differences:
        problem = (
            f"the reduced gradient of {name} was changed, and {differences[0]}. After all passes, "
            "call optimizer.synchronize() and make the same change on every rank. To weigh one "
            "rank's batch, scale its loss."
        )
        raise bad_argument(problem, AssertionError)
