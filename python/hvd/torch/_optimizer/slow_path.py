"""Settles what buckets cannot: a first step, further passes, and sparse or dropped gradients."""

from typing import NamedTuple

from torch import Tensor

from hvd import _runtime
from hvd._common import explain, ops
from hvd.exceptions import MismatchError
from hvd.torch._checksum import checksums
from hvd.torch._optimizer.agreement import Agreement, Standing
from hvd.torch._optimizer.buckets import Buckets
from hvd.torch._optimizer.gradients import Gradients
from hvd.torch._optimizer.options import OPERATION, bad_argument
from hvd.torch._optimizer.reduction import Reduction, forms_of, sparse_dim
from hvd.torch._optimizer.versions import Versions


class _Report(NamedTuple):
    rank: int
    shapes: dict[str, list[int]]  # by name, in the first round
    sent: list[int]  # buckets
    dropped: set[int]
    forms: dict[int, int]  # of the local parts, in the order of backward
    copies: dict[int, int]  # checksums of those that may be copies of reduced ones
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

    def run(self, everyone: Standing, is_ahead: bool, is_joining: bool) -> bool:
        """Leave only reduced parts. Returns whether any rank had a local one.

        If this rank `is_ahead`, a reader has yet to drop what this one has. This one then keeps its
        newer gradients out of the round, and drops the results.

        Cost: an allgather of reports and one more reduction, both linear in what they concern.
        """
        gradients, buckets = self._gradients, self._buckets
        withheld = gradients.discarded if is_ahead else set()
        own = [index for index in gradients.arrived if index not in withheld]
        local = dict(zip(own, gradients.writable(own), strict=True))
        reports = self._agreement.gather(self._report(local, withheld, everyone))
        _check_shapes([report for report in reports if report.shapes])
        self.has_run = True
        dropped = set[int]().union(*(report.dropped for report in reports))
        for index in dropped & gradients.reduced.keys() if is_joining else ():
            gradients.drop(index)
        forms: dict[int, int] = {}
        for report in reports:
            forms |= {index: forms.get(index, 0) | form for index, form in report.forms.items()}
        older = [i for i in forms if i in gradients.reduced and not buckets.in_flight(i)]

        fillers = buckets.match(number for report in reports for number in report.sent)
        if dropped and self._agreement.on_any(any(i in gradients.reduced for i in dropped)):
            buckets.land(whole=False)
            raise _dropped_unevenly(gradients.names[min(dropped)])
        fillers = {index: part for index, part in fillers.items() if index not in dropped}
        buckets.land(everyone.needs_whole, fillers)
        if everyone.exposed and forms:
            self._versions.check_additions(older)

        # A sum that the program has read, and has put back after `zero_grad`, is not summed again.
        for index, checksum in reports[0].copies.items():
            if all(report.copies.get(index) == checksum for report in reports):
                gradients.add(index, gradients.local(index))
                del forms[index]
        params, name = [gradients.params[index] for index in forms], f"{gradients.names[0]}.rest"
        results = self._reduction.run([*map(local.get, forms)], params, [*forms.values()], name)
        unchanged = dict.fromkeys(local.keys() - forms.keys())
        gradients.dropped &= withheld
        for index, part in [
            *zip(forms, results, strict=True),
            *fillers.items(),
            *unchanged.items(),
        ]:
            if index in withheld:
                gradients.dropped.add(index)
            else:
                gradients.add(index, part)
        gradients.arrived = {index: None for index in gradients.arrived if index in withheld}
        gradients.discarded = withheld

        gradients.sparse_dims |= {i: sparse_dim(gradients.params[i], f) for i, f in forms.items()}
        buckets.learn(forms)
        buckets.is_stale |= any(report.has_frozen for report in reports)
        return bool(forms)

    def _report(
        self, local: dict[int, Tensor | None], withheld: set[int], everyone: Standing
    ) -> _Report:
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
            gradients.dropped - withheld,
            dict(zip(present, forms_of(list(present.values())), strict=True)),
            dict(zip(made, checksums(made.values()), strict=True)),
            not everyone.is_for_a_hook and self._buckets.has_frozen(),
        )


def _dropped_unevenly(name: str) -> Exception:
    problem = (
        f"some ranks discarded the gradient of {name} after backward, and others kept theirs, with "
        "which it is already mixed. Call zero_grad on all ranks or none; to leave a rank's batch "
        "out, skip its backward."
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
