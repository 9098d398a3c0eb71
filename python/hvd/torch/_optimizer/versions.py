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
        self.has_added = False  # to the last round in which any rank did
        self.has_looked = False  # since that round

    def even_out(self, indices: Iterable[int], is_complete: bool) -> None:
        """Take the mean of the versions that differ, or raise if that may not be what was meant.

        A rank that has neither added nor looked takes the others' version. Unless `is_complete`,
        some rank has gone on to its step without what is still to be added.

        Cost: one pass over the gradients and a tiny allreduce, unless they differ.
        """
        gradients, agreement = self._gradients, self._agreement
        grads = {index: gradients.reduced[index] for index in indices}
        sums = digests(list(grads.values()))
        if agreement.is_same(zlib.crc32(repr(sums).encode())):
            return
        described = {i: (repr(s), _norm(g)) for (i, g), s in zip(grads.items(), sums, strict=True)}
        everyone = agreement.gather((_runtime.rank(), self.has_looked, self.has_added, described))
        voters = [each for each in everyone if each[1] or each[2]] or everyone
        # What a rank adds by hand is its share of a mean. In a sum, nothing tells it from the rest.
        may_differ = is_complete and all(each[1] for each in voters)
        may_differ &= self._reduction.op != ops.Sum
        common = set(grads).intersection(*(each[3] for each in everyone))
        differing = [i for i in sorted(common) if len({repr(each[3][i]) for each in everyone}) > 1]
        for index in () if may_differ else differing:
            _check_alike(gradients.names[index], {each[0]: each[3][index][1] for each in voters})

        votes = _runtime.rank() in [each[0] for each in voters]
        own = [grads[index].detach() if votes else None for index in differing]
        mean = Reduction(self._reduction.process_set, ops.Sum, postscale=1 / len(voters))
        name, params = f"{gradients.names[0]}.mean", [gradients.params[i] for i in differing]
        results = mean.run(own, params, mean.agree(own, name), name)
        for index, result in zip(differing, results, strict=True):
            gradients.put(index, result)


def digests(grads: Sequence[Tensor]) -> list[complex]:
    """Numbers that change with the gradients, even through `.data`, which `_version` does not."""
    values = [grad._values() if grad.is_sparse else grad.detach() for grad in grads]
    sums = [each.sum(dtype=torch.promote_types(each.dtype, torch.float32)) for each in values]
    return torch.stack([each.to(sums[0].device) for each in sums]).tolist() if sums else []


def _norm(grad: Tensor) -> float:
    values = grad.detach().coalesce().values() if grad.is_sparse else grad.detach()
    wide = torch.promote_types(values.dtype, torch.float32)
    return float(torch.linalg.vector_norm(values, dtype=wide))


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
