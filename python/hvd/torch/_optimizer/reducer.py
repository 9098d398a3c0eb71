"""Reduces the gradients of one optimizer, overlapping backward."""

import weakref
from collections import Counter
from collections.abc import Callable, Collection, Sequence

import torch
from torch.autograd import Variable

from hvd import _runtime
from hvd._common import ops
from hvd._process_set import ProcessSet
from hvd.torch._optimizer.agreement import Agreement
from hvd.torch._optimizer.gradient import Gradient
from hvd.torch._optimizer.hooks import Hooks, by_parameter
from hvd.torch._optimizer.options import Options
from hvd.torch._optimizer.pairing import repeat_checks
from hvd.torch._sharding import Route, parameters_of, routes

_name_uses: Counter[tuple[object, str]] = Counter()
_reducers: "weakref.WeakSet[Reducer]" = weakref.WeakSet()


def wire_names(
    optimizer: torch.optim.Optimizer, options: Options, known: set[int]
) -> dict[int, str]:
    """Request names for the parameters whose ids are not `known`.

    Two models often use the same names, so a name's later uses in the job are numbered.
    """
    # By ranks, since a removed set's id passes to a set with other members.
    scope = (
        _runtime.require_world("DistributedOptimizer").token,
        tuple(options.process_set.ranks or ()),
    )
    names = {}
    for group_index, group in enumerate(optimizer.param_groups):
        for index, param in enumerate(group["params"]):
            if id(param) not in known and id(param) not in names:
                name = options.names.setdefault(param, f"allreduce.noname.{group_index}.{index}")
                key = scope, name
                _name_uses[key] += 1
                names[id(param)] = name if _name_uses[key] == 1 else f"{name}#{_name_uses[key]}"
    return names


def has_peers(process_set: ProcessSet) -> bool:
    """Whether this rank takes part in reductions over `process_set`."""
    return _runtime.size() > 1 and process_set.included() is not False


def after_join() -> None:
    """Take back what was sent before a join, which other ranks may since have used up."""
    repeat_checks()
    with torch.no_grad():
        for reducer in list(_reducers):
            for gradient in reducer.gradients:
                gradient.localize()


class Reducer:
    """It holds no reference to its optimizer, whose end must remove the hooks."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.gradients: list[Gradient] = []  # by name, which is the same order on all ranks
        self.synchronized = False  # by the program's own call, with no backward since
        self.started = False  # whether a backward pass has completed gradients since the step
        self.in_backward = False
        self.sends = False  # whether this pass sends the gradients that it completes
        self.on_use = lambda: self._run(Agreement.reduce_for_use)
        self.world: _runtime.World | None = None
        self._param_ids: list[int] = []
        self._names: dict[int, str] = {}
        self._routes: dict[int, Route] = {}
        self._hooks: list[Hooks] = []
        self._groups: dict[int, list[Gradient]] = {}
        self._agreement: Agreement | None = None
        _reducers.add(self)

    @property
    def names(self) -> Collection[str]:
        """Its requests' names; none if there is no one to send to."""
        return self._names.values() if self.world is _runtime.current_world() else ()

    def follow(self, optimizer: torch.optim.Optimizer) -> None:
        """Cover the parameters that `optimizer` has now, in the job as it is now."""
        if self.world is not _runtime.current_world():
            self.close()
            self.world = _runtime.current_world()
        params = parameters_of(optimizer)
        ids = list(map(id, params))
        if ids == self._param_ids or not has_peers(self.options.process_set):
            return
        self._routes = routes(params, self.options.op, self.options.process_set)
        self._param_ids = ids
        names = self._names | wire_names(optimizer, self.options, set(self._names))
        self._names = {key: names[key] for key in ids}
        hooks = {id(p): self._hooks_on(p, optimizer) for p in params if id(p) in self._routes}
        self._use([hooks[key] for key in sorted(hooks, key=self._names.__getitem__)])
        self._groups = self._grouped(list(hooks.values()))
        self._claim(self._hooks)
        if self._agreement is None:
            name = f"{min(self._names.values())}.agreement"
            self._agreement = Agreement(self.gradients, name, self.options.process_set)
        self._agreement.gradients = self.gradients

    def close(self) -> None:
        """Remove the hooks that no other optimizer needs."""
        self._use([])
        self._param_ids, self._names, self._agreement = [], {}, None
        self.started = self.in_backward = False

    def reduce_for_step(self, whole: bool = True) -> None:
        """Unless `whole`, a gradient may be left with only this rank's slice reduced."""
        self._run(lambda agreement: agreement.reduce_for_step(whole))
        self.started = False
        self._claim([hooks for hooks in self._hooks if hooks.reducer is not self])

    def reduce_early(self) -> None:
        if not self.synchronized:
            self._run(Agreement.reduce_early)

    def zero(self) -> None:
        self.synchronized = self.in_backward = False
        for gradient in self.gradients:
            if gradient.passes or gradient.shown is not None:
                gradient.zero()

    def drop_scattered(self) -> None:
        """Leave no gradient for the program to read that is right only in this rank's slice."""
        for gradient in self.gradients:
            if gradient.scattered:
                gradient.param.grad, gradient.scattered = None, False

    def restart_count(self) -> None:
        for gradient in self.gradients:
            gradient.passes = 0

    def enter_backward(self) -> bool:
        """Prepare for a pass that completes gradients. False if there is no one to send to."""
        if self._agreement is None or self.world is not _runtime.current_world():
            return False
        # Only sums can be reduced in parts, which a further pass would call for.
        self.sends = self.options.op in (ops.Average, ops.Sum)
        if self.started:
            for gradient in self.gradients:
                gradient.notice_replacement()
                # What we sent now could be paired with what another rank has discarded.
                self.sends &= not gradient.withdrawn
        self.started = self.in_backward = True
        Variable._execution_engine.queue_callback(self._leave_backward)
        return True

    def _leave_backward(self) -> None:
        self.in_backward = False
        passes = self.options.backward_passes_per_step
        for gradient in self.gradients:
            if gradient.passes < passes and gradient.param.requires_grad:
                gradient.show(self.on_use)

    def _run(self, reduce: Callable[[Agreement], None]) -> None:
        self.in_backward = False
        agreement = self._agreement
        if agreement is None or self.world is not _runtime.current_world():
            self._abandon()
            return
        try:
            with torch.no_grad():
                reduce(agreement)
        except BaseException:
            self._abandon()
            raise

    def _abandon(self) -> None:
        for gradient in self.gradients:
            gradient.abandon()

    def _hooks_on(self, param: torch.Tensor, optimizer: torch.optim.Optimizer) -> Hooks:
        hooks = by_parameter.get(id(param))
        if hooks is None:
            hooks = Hooks(Gradient(param, self._names[id(param)], self.options), self)
        elif hooks.reducer.world is not self.world:
            hooks.gradient.abandon()
        if isinstance(optimizer, torch.optim.SparseAdam):
            hooks.gradient.sparse_dim = 1
        return hooks

    def _use(self, wanted: list[Hooks]) -> None:
        for hooks in wanted:
            hooks.users += 1
        for hooks in self._hooks:
            hooks.users -= 1
            if not hooks.users:
                hooks.remove()
        self._hooks = wanted
        self.gradients = [hooks.gradient for hooks in wanted]

    def _claim(self, claimed: Sequence[Hooks]) -> None:
        for hooks in claimed:
            gradient = hooks.gradient
            hooks.reducer, hooks.group = self, self._groups.get(id(gradient.param))
            gradient.name, gradient.options = self._names[id(gradient.param)], self.options
            gradient.process_set, gradient.scale = self._routes[id(gradient.param)]

    def _grouped(self, in_model_order: list[Hooks]) -> dict[int, list[Gradient]]:
        """Each grouped parameter's group. Results never depend on fusion, so ranks may differ."""
        gradients = {id(hooks.gradient.param): hooks.gradient for hooks in in_model_order}
        groups = self.options.groups or []
        if isinstance(groups, int):
            lists: list[list[Gradient]] = [[] for _ in range(min(groups, len(gradients)))]
            for index, gradient in enumerate(gradients.values()):
                lists[index * len(lists) // len(gradients)].append(gradient)
        else:
            lists = [[gradients[id(p)] for p in group if id(p) in gradients] for group in groups]
        return {id(gradient.param): members for members in lists for gradient in members}
