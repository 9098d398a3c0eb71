"""Which reducer serves each parameter.

That is the one made for the optimizer that was built last. It serves older optimizers too, and
lasts while any needs it, so that a live optimizer never depends on when a rank collects another.
"""

import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from weakref import WeakValueDictionary

from torch import Tensor
from torch.optim import Optimizer, SparseAdam

from hvd import _core, _runtime
from hvd._process_set import ProcessSet
from hvd.torch._optimizer.agreement import summons
from hvd.torch._optimizer.names import forget_names, name_parameters, wire_names
from hvd.torch._optimizer.options import OPERATION, Options, bad_argument
from hvd.torch._optimizer.pairing import repeat_checks
from hvd.torch._optimizer.reducer import Reducer
from hvd.torch._optimizer.taps import Tap, attached, listeners
from hvd.torch._sharding import Route, parameters_of, routes

_all: "WeakValueDictionary[int, Reducers]" = WeakValueDictionary()
_numbers = itertools.count()


class Reducers:
    """One optimizer's. It holds no reference to the optimizer, whose end must `close` it."""

    def __init__(self, optimizer: Optimizer, options: Options) -> None:
        self._options = options
        self._is_sparse = isinstance(optimizer, SparseAdam)
        self._params: list[Tensor] = []
        self._taps: list[Tap] = []  # by name, which is the same order on all ranks
        self._owners: dict[Reducer | None, None] = {}  # their reducers, for as long as all live
        self._names: dict[int, str] = {}
        self._world: object = None
        _all[next(_numbers)] = self

    def __iter__(self) -> Iterator[Reducer]:
        if not listeners.keys() >= self._owners.keys():
            self._owners = dict.fromkeys(tap.reducer for tap in self._taps)
        return filter(None, self._owners)

    @property
    def names(self) -> Collection[str]:
        """Its requests' names; none if there is no one to send to."""
        return self._names.values() if self._world is _runtime.current_world() else ()

    def follow(self, optimizer: Optimizer) -> None:
        """Cover the parameters that `optimizer` has now, in the job as it is now."""
        params, options = parameters_of(optimizer), self._options
        others = [owner.options for owner in self if owner.options is not options]
        if not (
            self._world is _runtime.require_world(OPERATION)
            and len(params) == len(self._params)
            and all(map(operator.is_, params, self._params))
            and None not in self._owners
            and all(other.settings() == options.settings() for other in others)
        ):
            name_parameters(optimizer, self._options)
            self._params = params
            self.wake()

    def sleep(self, optimizer: Optimizer) -> None:
        """Take no part in the job until a gradient is read: one rank may have copied it alone."""
        name_parameters(optimizer, self._options)
        self._doze(parameters_of(optimizer))

    def _doze(self, params: list[Tensor]) -> None:
        self._params = params
        self._use([Tap(p) for p in dict.fromkeys(self._params) if id(p) not in attached])
        if self._taps:
            listeners[Reducer(self._taps, [""] * len(self._taps), self._options, None)] = None

    def wake(self) -> None:
        """Make new reducers for all its parameters. Cost: linear, and the next step is slow."""
        options = self._options
        if self._world is not _runtime.current_world():
            self._world, self._names = _runtime.current_world(), {}
        params = self._params if has_peers(options.process_set) else []
        found = routes(params, options.op, options.process_set)
        self._names = wire_names(params, options, self._names)
        shared = {self._names[id(param)]: param for param in params if id(param) in found}
        taps = [attached.get(id(shared[name])) or Tap(shared[name]) for name in sorted(shared)]
        pending = [tap for tap in taps if tap.reducer and tap.reducer.passes[tap.index]]
        for owner in dict.fromkeys(tap.reducer for tap in taps if tap.reducer):
            _check_reusable(owner, options)
        release(taps)
        self._use(taps)
        by_route: dict[Route, list[Tap]] = {}
        for tap in taps:
            by_route.setdefault(found[id(tap.param)], []).append(tap)
        for route, listed in by_route.items():
            reducer = Reducer(listed, [self._names[id(t.param)] for t in listed], options, route)
            if self._is_sparse:
                reducer.sparse_dims = dict.fromkeys(range(len(listed)), 1)
            listeners[reducer] = None
        for tap in pending:
            tap.reducer.arrived[tap.index], tap.reducer.guarded = None, True
        _core.while_waiting(_answer)

    def change(self, options: Options) -> None:
        """Give up its reducers, which would reduce by the old options."""
        release(self._taps, detach=True)
        self.close()
        self._options = options

    def are_shared(self) -> bool:
        """Whether some other optimizer may step on these gradients too."""
        return max(map(len, map(operator.attrgetter("users"), self._taps)), default=0) > 1

    def close(self) -> None:
        self._use([])
        self._params, self._world = [], None

    def _use(self, taps: list[Tap]) -> None:
        before, self._taps, self._owners = self._taps, taps, {None: None}
        for tap in taps:
            tap.users.append(self)
        for tap in before:
            tap.users.remove(self)
        for owner in dict.fromkeys(tap.reducer for tap in before if tap.reducer):
            if not any(tap.users for tap in owner.taps):
                owner.abandon()
                _close(owner)


def release(taps: Sequence[Tap], detach: bool = False) -> None:
    """Take these from their reducers, and leave all the gradients of those local."""
    taken = set(taps)
    for owner in dict.fromkeys(tap.reducer for tap in taps if tap.reducer):
        owner.hand_back()
        del listeners[owner]
        if rest := [tap for tap in owner.taps if tap not in taken]:
            names = [owner.names[tap.index] for tap in rest]
            route = owner.route if owner.is_current else None
            listeners[remainder := Reducer(rest, names, owner.options, route)] = None
            if not any(tap.users for tap in rest):
                _close(remainder)
    for tap in taps if detach else ():
        tap.detach()


def _close(reducer: Reducer) -> None:
    del listeners[reducer]
    for tap in reducer.taps:
        tap.detach()


def _check_reusable(owner: Reducer, options: Options) -> None:
    """A sum can be turned into a mean over the same ranks, and back. Nothing else can be undone."""
    given = owner.options
    adds = given.adds() and options.adds()
    is_same = given.process_set is options.process_set and (given.op == options.op or adds)
    if owner.is_current and owner.has_started and owner.reduced and not is_same:
        problem = (
            f"the gradient of {owner.names[0]} has been reduced for another optimizer, with "
            "another op or process set. Call this one's zero_grad() before backward."
        )
        raise bad_argument(problem)


def has_peers(process_set: ProcessSet) -> bool:
    """Whether this rank takes part in reductions over `process_set`."""
    return _runtime.size() > 1 and process_set.included() is not False


@contextmanager
def gradients_at_one_stage(optimizer: Optimizer) -> Iterator[None]:
    """Within this, `.grad` is local on all ranks, or reduced on all if any had begun to reduce.

    So all can multiply it by one factor, and each pass is multiplied once. All ranks must enter.
    Cost: a tiny allreduce, unless some rank has begun.
    """
    for reducer in getattr(optimizer, "_reducers", ()):
        reducer.settle_if_begun()
    before, Reducer.reads_locally = Reducer.reads_locally, True
    try:
        yield
    finally:
        Reducer.reads_locally = before


def around_join(join: Callable[[], int]) -> int:
    """A joined rank misses the others' rounds, so afterwards all learn their buckets anew."""
    joined = [
        r for r in listeners if r.is_current and r.route and not r.route.process_set.process_set_id
    ]
    for reducer in joined:
        reducer.before_join()
    last = join()
    repeat_checks()
    for reducer in joined:
        reducer.forget_plan()
    return last


def drop_gradients(params: Iterable[Tensor], held: Mapping[int, Tensor] | None = None) -> None:
    """Of those that no reducer serves. One in a buffer of the program's stays there, as zeros."""
    for param in params:
        if id(param) not in attached:
            grad = (held or {}).get(id(param), _core.raw_grad(param))
            is_held = grad is not None and (id(param) in (held or ()) or grad._is_view())
            _core.set_raw_grad(param, grad if is_held else None)
            if is_held:
                grad.detach().zero_()


def _start_afresh() -> None:
    """After a recovery, put every optimizer to sleep, with no gradients.

    Each then takes its names when it is first used. Survivors and newcomers do that in one order,
    whereas they have built different optimizers.
    """
    everyones = {reducers: reducers._params for reducers in _all.values()}
    held = {id(each.params[i]): grad for each in listeners for i, grad in each.held.items()}
    for reducers in everyones:
        reducers.close()
    forget_names()
    for reducers, params in everyones.items():
        drop_gradients(params, held)
        reducers._doze(params)


_runtime.recovery.fresh_starts.append(_start_afresh)


def _answer(absent: list[int]) -> None:
    """Called while this rank waits in any collective for `absent`, who may be reading gradients."""
    if listeners and (world := _runtime.current_world()):
        world.core.attend()
        # Ranks that read different optimizers' gradients must take them in the same order.
        own = [each.names[0] for each in listeners if summons(each.position)]
        # A dormant reducer cannot tell whether it is meant, so it comes last.
        for reducer in sorted(listeners, key=lambda each: not each.is_current) if absent else ():
            if all(reducer.names[0] < name for name in own) and reducer.answer(absent):
                break
