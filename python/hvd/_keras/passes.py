"""The backward passes that await an optimizer's step, as something to save and restore.

Each rank sums its own, and usually one rank saves. So where it is safe to, `fit` ends an epoch by
giving every rank the average of the sums, which changes no step.
"""

import base64
import io
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import numpy as np

from hvd import _collectives, _runtime
from hvd._common import explain
from hvd._gradients import ReductionPlan, identity

Saved = dict[str, Any]  # fit for JSON

_all: "WeakSet[PendingPasses]" = WeakSet()


class PendingPasses:
    """Those of one optimizer's accumulator. Sums are known by their variables' positions."""

    def __init__(self, plan: ReductionPlan, accumulator: Any) -> None:
        self._plan, self._accumulator = plan, accumulator
        self._variables: dict[int, Any] = {}  # in the order of their first passes
        self._restored: Saved | None = None  # until a pass says which variables it is for
        self._restored_at: int | None = None
        self._shared_at: int | None = None
        self._others_owner: list[int] | None = None  # of passes that another rank cannot use
        self._has_met = False
        self._epoch_steps: int | None = None  # if all ranks' epochs are known to end together
        self._epoch_start = 0
        self._is_in_step = True
        _all.add(self)

    def is_started(self) -> bool:
        return bool(self._variables or self._restored)

    def before_pass(self, variables: Sequence[Any] = ()) -> None:
        self._variables |= {id(identity(variable)): variable for variable in variables}
        if not self._has_met:  # one rank may have restored its passes alone
            self.broadcast()
        if owner := self._foreign_owner() or self._others_owner:
            raise self._refusal("only those of rank {} of {}".format(*owner))
        self._resume()

    def save(self) -> Saved:
        if self._restored is not None:
            return self._restored
        passes, taken = self._plan.backward_passes_per_step, self._accumulator.passes_taken
        saved = {"passes": passes, "taken": taken, "owner": None, "sums": []}
        if taken % passes:
            saved["sums"] = [_encoded(sum_) for sum_ in self._sums()]
            is_shared = taken == self._shared_at or self._accumulator.sums_are_reduced
            if not is_shared and (not _runtime.is_initialized() or self._plan.reduces()):
                saved["owner"] = _place()
        return saved

    def restore(self, saved: Saved) -> None:
        """Passes that are of no use here are refused only at the next: many load to evaluate."""
        if saved["passes"] != self._plan.backward_passes_per_step:
            return  # the program has chosen other steps
        self._restored, self._others_owner = saved, None
        if not self._foreign_owner():
            self._resume()  # now, since a traced step runs no Python
        elif self._variables:
            self._accumulator.block()

    def drop(self) -> None:
        self._restored = self._restored_at = self._shared_at = self._others_owner = None
        self._accumulator.resume(0, [], [])

    def start_afresh(self) -> None:
        """After a recovery. A survivor's step has been traced, and will meet no newcomer's."""
        self.drop()
        self._has_met = self._is_in_step = True

    def broadcast(self, root_rank: int = 0) -> None:
        """If some ranks have just restored passes, all do, or else all refuse their next pass."""
        self._has_met = True
        if not self._plan.reduces():
            return
        is_fresh = self._restored is not None or self._restored_at == self._accumulator.passes_taken
        ranks = self._gather((_runtime.rank(), is_fresh, self._taken()))
        fresh = {rank: taken for rank, has_restored, taken in ranks if has_restored}
        if not fresh:
            return
        source = root_rank if root_rank in fresh else min(fresh)
        behind = [rank for rank, _, taken in ranks if rank not in fresh and taken != fresh[source]]
        if behind:
            saved = self._first(self.save() if _runtime.rank() == source else None)
            if _runtime.rank() in behind:
                self.restore(saved)
        self._others_owner = self._first(self._foreign_owner())
        if self._others_owner:
            self._restored = self.save()
            self._accumulator.block()

    def begin_fit(self, steps: int | None, epochs: int | None) -> None:
        # After unequal epochs, another rank may be waiting in a step, and not here.
        if self._is_in_step and self._plan.reduces():
            self.broadcast()
            expected = [(steps, epochs)] * len(self._plan.process_set.ranks or ())
            self._is_in_step = self._gather((steps, epochs)) == expected and steps is not None
            self._epoch_steps = steps if self._is_in_step else None

    def begin_epoch(self) -> None:
        self.before_pass()
        self._epoch_start = self._taken()

    def skip(self, steps: int) -> None:
        """Count steps that the epoch took before it was resumed."""
        self._epoch_start -= steps

    def end_epoch(self) -> None:
        if self._epoch_steps is None:
            return
        if self._taken() - self._epoch_start < self._epoch_steps:  # its data ran out
            self._is_in_step, self._epoch_steps = False, None
        else:
            self.share()

    def share(self) -> None:
        """Give every rank the average of the sums. All call this after the same pass."""
        taken = self._taken()
        if taken % self._plan.backward_passes_per_step == 0 or not self._plan.reduces():
            return
        variables, sums = list(self._variables.values()), self._sums()
        local = self._accumulator.local.among(variables)
        shared = [i for i in range(len(variables)) if not local[i]]
        answers = self._gather(None if self._restored else [sums[i] is not None for i in shared])
        # Where some rank has taken no pass since they were restored, they are alike already.
        if len(answers) != self._plan.process_set.size() or None in answers:
            return
        shared = [i for i, *has_sum in zip(shared, *answers, strict=True) if any(has_sum)]
        sent = [_or_zeros(sums[i], variables[i]) for i in shared]
        averages = _collectives.grouped_allreduce(sent, process_set=self._plan.process_set)
        for i, average in zip(shared, averages, strict=True):
            sums[i] = average
        self._accumulator.resume(taken, variables, sums)
        self._shared_at = taken

    def _resume(self) -> None:
        if self._restored is None or not self._variables:
            return
        saved, known = self._restored, list(self._variables.values())
        sums = [_decoded(text) for text in saved["sums"]] or [None] * len(known)
        if len(sums) != len(known) or not all(map(_fits, sums, known)):
            raise self._refusal("they are for other variables")
        self._accumulator.resume(saved["taken"], known, sums)
        self._restored, self._restored_at = None, saved["taken"]
        self._shared_at = saved["taken"] if saved["owner"] is None else None

    def _foreign_owner(self) -> list[int] | None:
        """The rank and size of the process whose own passes these are, if it is not this one."""
        owner: list[int] | None = self._restored["owner"] if self._restored else None
        return None if owner == _place() else owner

    def _gather(self, value: Any) -> list[Any]:
        return _collectives.gather_objects(value, "passes", self._plan.process_set, joinable=True)

    def _first(self, value: Any) -> Any:
        """The first of the ranks' values that is not None."""
        return next(filter(None, self._gather(value)), None)

    def _taken(self) -> int:
        taken: int = self._restored["taken"] if self._restored else self._accumulator.passes_taken
        return taken

    def _sums(self) -> list[Any]:
        return [_widened(sum_) for sum_ in self._accumulator.sums(list(self._variables.values()))]

    def _refusal(self, what: str) -> ValueError:
        problem = (
            f"the saved optimizer had backward passes that awaited their step, but {what}. Save "
            f"after a multiple of {self._plan.backward_passes_per_step} passes, or have each rank "
            "save and load its own file. To go on without them, call the optimizer's "
            "drop_pending_passes() on every rank."
        )
        return ValueError(explain(self._plan.operation, problem))


def _start_afresh() -> None:
    for passes in _all:
        passes.start_afresh()


_runtime.recovery.fresh_starts.append(_start_afresh)


def _place() -> list[int]:
    return [_runtime.rank(), _runtime.size()] if _runtime.is_initialized() else [0, 1]


def _fits(sum_: Any, variable: Any) -> bool:
    return sum_ is None or sum_.shape == tuple(variable.shape)


def _widened(sum_: Any) -> Any:
    """As float32 at least, since NumPy cannot store bfloat16."""
    return sum_ if sum_ is None or sum_.itemsize >= 4 else sum_.astype(np.float32)


def _or_zeros(sum_: Any, variable: Any) -> Any:
    dtype = np.float64 if variable.dtype == "float64" else np.float32
    return np.zeros(tuple(variable.shape), dtype) if sum_ is None else np.asarray(sum_)


def _encoded(array: Any) -> str | None:
    if array is None:
        return None
    np.save(buffer := io.BytesIO(), array)
    return base64.b64encode(buffer.getvalue()).decode()


def _decoded(text: str | None) -> Any:
    return None if text is None else np.load(io.BytesIO(base64.b64decode(text)))
