"""Settles what buckets cannot: a first step, further passes, and sparse or dropped gradients."""

from typing import NamedTuple

from torch import Tensor

from hvd import _runtime
from hvd._common import explain, ops
from hvd.exceptions import MismatchError
from hvd.torch._optimizer.agreement import IN_BACKWARD, Agreement, Standing
from hvd.torch._optimizer.buckets import Buckets
from hvd.torch._optimizer.gradients import Gradients
from hvd.torch._optimizer.options import OPERATION, bad_argument
from hvd.torch._optimizer.reduction import Reduction, forms_of, sparse_dim
from hvd.torch._optimizer.versions import Versions, digests


class _Report(NamedTuple):
    rank: int
    shapes: dict[str, list[int]]  # by name, in the first round
    sent: list[int]  # buckets
    dropped: set[int]
    forms: dict[int, int]  # of the local parts, in the order of backward
    copies: dict[int, complex]  # digests of those that may be copies of reduced ones
    has_frozen: bool


class SlowPath:
    def __init__(
        self,
        gradients: Gradients,
        buckets: Buckets,
        versions: Versions,
        agreement: Agreement,
        reduction: Reduction,
    ) -> None:
        self._gradients, self._buckets, self._versions = gradients, buckets, versions
        self._agreement, self._reduction = agreement, reduction
        self.has_run = False

    def run(self, everyone: Standing) -> bool:
        """Leave only reduced parts. Returns whether any rank had a local one.

        Cost: an allgather of reports and one more reduction, both linear in what they concern.
        """
        gradients, buckets = self._gradients, self._buckets
        local = dict(zip(gradients.arrived, gradients.writable([*gradients.arrived]), strict=True))
        reports = self._agreement.gather(self._report(local, everyone))
        _check_shapes([report for report in reports if report.shapes])
        self.has_run = True
        dropped = set[int]().union(*(report.dropped for report in reports))
        forms: dict[int, int] = {}
        for report in reports:
            forms |= {index: forms.get(index, 0) | form for index, form in report.forms.items()}
        older = [i for i in forms if i in gradients.reduced and not buckets.in_flight(i)]

        fillers = buckets.match(number for report in reports for number in report.sent)
        is_kept = any(index in gradients.reduced for index in dropped)
        if dropped and self._agreement.on_any(is_kept):
            buckets.land(whole=False)
            raise dropped_unevenly(f"the gradient of {gradients.names[min(dropped)]}")
        fillers = {index: part for index, part in fillers.items() if index not in dropped}
        buckets.land(everyone.needs_whole, fillers)
        if everyone.exposed and forms:
            self._versions.even_out(older, is_complete=all(report.forms for report in reports))

        # A sum that the program has read, and has put back after `zero_grad`, is not summed again.
        for index, digest in reports[0].copies.items():
            if all(report.copies.get(index) == digest for report in reports):
                gradients.add(index, gradients.local(index))
                del forms[index]
        params, name = [gradients.params[index] for index in forms], f"{gradients.names[0]}.rest"
        results = self._reduction.run([*map(local.get, forms)], params, [*forms.values()], name)
        for index, part in [*zip(forms, results, strict=True), *fillers.items()]:
            gradients.add(index, part)
        for index in local.keys() - forms.keys():
            gradients.add(index, None)
        gradients.arrived, gradients.dropped = {}, set()

        gradients.sparse_dims |= {i: sparse_dim(gradients.params[i], f) for i, f in forms.items()}
        buckets.learn(forms)
        buckets.is_stale |= any(report.has_frozen for report in reports)
        return bool(forms)

    def _report(self, local: dict[int, Tensor | None], everyone: Standing) -> _Report:
        gradients = self._gradients
        pairs = zip(gradients.names, gradients.params, strict=True)
        present = {index: grad for index, grad in local.items() if grad is not None}
        made = {}
        if everyone.exposed and self._reduction.op == ops.Sum:
            made = {i: grad for i, grad in present.items() if not gradients.passes[i]}
        return _Report(
            _runtime.rank(),
            {}
            if self.has_run
            else {name.partition("#")[0]: list(param.shape) for name, param in pairs},
            list(self._buckets.sent),
            gradients.dropped,
            dict(zip(present, forms_of(list(present.values())), strict=True)),
            dict(zip(made, digests(list(made.values())), strict=True)),
            everyone.lowest > IN_BACKWARD and self._buckets.has_frozen(),
        )


def dropped_unevenly(what: str) -> Exception:
    problem = (
        f"some ranks discarded {what} after backward, and others kept theirs, with which it is "
        "already mixed. Call zero_grad on all ranks or none; to leave a rank's batch out, skip its "
        "backward."
    )
    return bad_argument(problem, AssertionError)


def _check_shapes(reports: list[_Report]) -> None:
    """Gradients travel by position, so nothing else would notice a name that differs."""
    for other in reports[1:]:
        first = reports[0]
        for name in first.shapes | other.shapes if first.shapes != other.shapes else ():
            one, two = (report.shapes.get(name, "missing") for report in (first, other))
            if one != two:
                problem = (
                    f"Mismatched parameters: {name} is {one} on rank {first.rank} and {two} on "
                    f"rank {other.rank}. Build the same optimizers everywhere, in the same order."
                )
                raise MismatchError(explain(OPERATION, problem))
