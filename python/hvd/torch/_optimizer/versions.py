"""Keeps the replicas equal, whatever each rank's program does to the reduced gradients."""

import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Final

import torch
from torch import Tensor

from hvd import _runtime
from hvd._common import ops
from hvd.torch._optimizer.agreement import Agreement
from hvd.torch._optimizer.gradients import Gradients
from hvd.torch._optimizer.options import bad_argument
from hvd.torch._optimizer.reduction import Reduction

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

        Cost: two passes over the gradients and a tiny allreduce, unless they differ.
        """
        gradients, agreement = self._gradients, self._agreement
        grads = {index: gradients.reduced[index] for index in indices}
        found = digests(list(grads.values()))
        if agreement.is_same(zlib.crc32(repr(found).encode())):
            return
        has_a_say = self.has_looked or self.has_added
        everyone = agreement.gather(
            (_runtime.rank(), has_a_say, dict(zip(grads, found, strict=True)))
        )
        theirs = {rank: each for rank, _, each in everyone}
        voters = [rank for rank, has_a_say, _ in everyone if has_a_say] or list(theirs)
        common = sorted(set(grads).intersection(*theirs.values()))
        differing = [i for i in common if len({repr(each[i]) for each in theirs.values()}) > 1]
        # In a sum, nothing tells what a rank has added by hand from what all have.
        if not self.were_synchronized or self._reduction.op == ops.Sum:
            for index in differing:
                _check_alike(gradients.names[index], {r: abs(theirs[r][index][1]) for r in voters})

        votes = _runtime.rank() in voters
        own = [grads[index].detach() if votes else None for index in differing]
        mean = Reduction(self._reduction.process_set, ops.Sum, postscale=1 / len(voters))
        name, params = f"{gradients.names[0]}.mean", [gradients.params[i] for i in differing]
        results = mean.run(own, params, mean.agree(own, name), name)
        for index, result in zip(differing, results, strict=True):
            gradients.put(index, result)


def digests(grads: Sequence[Tensor]) -> list[list[complex]]:
    """Each one's sum and norm. Unlike `_version`, they show a change made through `.data`."""
    values = [
        grad.detach().coalesce().values() if grad.is_sparse else grad.detach() for grad in grads
    ]
    wide = [(each, torch.promote_types(each.dtype, torch.float32)) for each in values]
    measures = torch.sum, torch.linalg.vector_norm
    found = [measure(each, dtype=dtype) for each, dtype in wide for measure in measures]
    return (
        torch.stack([each.to(found[0].device) for each in found]).view(-1, 2).tolist()
        if found
        else []
    )


def _check_alike(name: str, norms: dict[int, float]) -> None:
    (first, expected), *others = norms.items()
    for rank, norm in others:
        if repr(norm) != repr(expected) and not math.isclose(norm, expected, rel_tol=_ROUNDING):
            problem = (
                f"the reduced gradient of {name} was changed, and has the norm {expected:.4g} on "
                f"rank {first} but {norm:.4g} on rank {rank}. After all passes, call "
                "optimizer.synchronize() and make the same change on every rank. To weigh one "
                "rank's batch, scale its loss."
            )
            raise bad_argument(problem, AssertionError)
