"""Optimizer state of which each of n ranks keeps 1/n.

The optimizer keeps its parameters and groups, so schedulers and `zero_grad` see no change. Only
during a step are they swapped for this rank's slices. A state tensor that has its parameter's shape
is *whole*, as after `load_state_dict`, and the next step cuts it.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor
from torch.optim import Optimizer

from hvd import _collectives, _runtime
from hvd._common import explain
from hvd._process_set import ProcessSet
from hvd.torch import _patches
from hvd.torch._placement import all_shards, placement_of, replicas_of
from hvd.torch._sharding.elementwise import ELEMENTWISE, base_class, check_shardable, parameters_of
from hvd.torch._sharding.layout import Cut, Layout
from hvd.torch._sharding.slices import gather_into, is_cut, own_span
from hvd.torch._sharding.stepping import GATHER, STEP_HOOKS, step_slices
from hvd.torch._sharding.tensors import unmarked

_COPIED_ON = "_hvd_copied_on"  # on a copy until its first step: the rank whose slices it holds
_SAVE_HOOKS = "_optimizer_state_dict_pre_hooks"

_sharded: WeakValueDictionary[int, Optimizer] = WeakValueDictionary()


def sharding_of(optimizer: Optimizer) -> "Sharding | None":
    # An optimizer shares its hooks with its DistributedOptimizer, as it does its state.
    hooks = getattr(optimizer, _SAVE_HOOKS, {}).values()
    return next((hook for hook in hooks if isinstance(hook, Sharding)), None)


def shard(operation: str, optimizer: Optimizer, process_set: ProcessSet) -> "Sharding":
    """Mark the optimizer's state as sharded over `process_set`, from its next step on."""
    check_shardable(operation, optimizer)
    sharding = sharding_of(optimizer)
    if sharding is None:
        sharding = Sharding(process_set)
        optimizer.register_state_dict_pre_hook(sharding)
    elif sharding.process_set is not process_set:
        problem = f"the state is already sharded over {sharding.process_set}. Pass that set."
        raise ValueError(explain(operation, problem))
    _sharded[id(optimizer)] = optimizer
    return sharding


def looks_like_slice(value: object, param: Tensor) -> bool:
    """By its shape alone, for state whose `Sharding` may be unknown."""
    return isinstance(value, Tensor) and value.ndim == 1 and value.shape != param.shape


def sharded_optimizers() -> list[Optimizer]:
    return list(_sharded.values())


def local_state_dict(optimizer: Optimizer) -> dict[str, Any]:
    """`optimizer.state_dict()`, slices and all, in plain tensors."""
    sharding = sharding_of(optimizer)
    with sharding.showing_slices() if sharding else nullcontext():
        saved = optimizer.state_dict()
    if any(map(placement_of, parameters_of(optimizer))):
        for key, entry in saved["state"].items():
            saved["state"][key] = {name: unmarked(value) for name, value in entry.items()}
    return saved


def has_step_hooks(optimizer: Optimizer) -> bool:
    """A hook may clip or log, and so needs whole gradients."""
    return any(getattr(optimizer, hooks) for hooks in STEP_HOOKS)


class Sharding:
    """Steps an optimizer on slices. As its state-dict hook, it keeps slices from being saved."""

    _layout: Layout | None = None  # of the last step

    def __init__(self, process_set: ProcessSet) -> None:
        self.process_set = process_set
        self.shows_slices = False
        _keep_in_copies()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_layout"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _keep_in_copies()

    def __call__(self, optimizer: Optimizer) -> None:
        _check_holder(optimizer)
        if not self.shows_slices and self.slices_in(optimizer):
            problem = (
                "this rank holds only its slice of the state. Call consolidate_state_dict() on "
                "every rank first, or use hvd.train.save_checkpoint."
            )
            raise RuntimeError(explain("state_dict", problem))

    @contextmanager
    def showing_slices(self) -> Iterator[None]:
        self.shows_slices = True
        try:
            yield
        finally:
            self.shows_slices = False

    def owners(self, param: Tensor) -> ProcessSet | None:
        """The ranks among which the state of `param` is cut, or None if it stays whole."""
        ranks = replicas_of(param, self.process_set) if self.process_set.included() else None
        return ranks if ranks and is_cut(param, ranks) else None

    def is_slice(self, value: Any, param: Tensor) -> bool:
        """Whether `value`, from the state of `param`, has been cut."""
        if not looks_like_slice(value, param) or (owners := self.owners(param)) is None:
            return False
        span = own_span(param, owners)
        return bool(len(value) == span.stop - span.start)

    def slices_in(self, optimizer: Optimizer) -> list[tuple[Tensor, str]]:
        """The (parameter, key) of each state tensor that has been cut."""
        return [
            (param, key)
            for param in dict.fromkeys(parameters_of(optimizer))  # torch lets a group repeat one
            for key, value in optimizer.state.get(param, {}).items()
            if self.is_slice(value, param)
        ]

    def consolidate(self, optimizer: Optimizer) -> None:
        """Make the state whole on every rank, until the next step."""
        with _collectives.failing("allgather", "shard_state.state", self.process_set):
            _check_holder(optimizer)
        for param, key in self.slices_in(optimizer):
            state, owners = optimizer.state[param], self.owners(param)
            assert owners is not None
            whole = state[key].new_empty(param.shape)
            gather_into([(whole, state[key])], "shard_state.state", owners)
            state[key] = whole

    def step(self, optimizer: Optimizer, plain_step: Callable[[], Any]) -> Any:
        """Run `plain_step` on this rank's slices, then gather the parameters.

        Only this rank's slice of each gradient is read. The optimizer's hooks run around all of
        it, and so see whole parameters. Each rank receives (n - 1)/n of the parameters' bytes.
        """
        return Optimizer.profile_hook_step(lambda _: self._step(optimizer, plain_step))(optimizer)

    def _step(self, optimizer: Optimizer, plain_step: Callable[[], Any]) -> Any:
        with _collectives.failing("allgather", GATHER, self.process_set):
            _check_holder(optimizer)
        vars(optimizer).pop(_COPIED_ON, None)
        cut = self._cut_among(parameters_of(optimizer))
        if self._layout is None or not self._layout.fits(optimizer, cut):
            # Another class may tell its parameters apart, as by their positions in a group.
            self._layout = Layout(optimizer, cut, in_runs=base_class(optimizer) in ELEMENTWISE)
        return step_slices(optimizer, plain_step, self._layout)

    def _cut_among(self, params: list[Tensor]) -> Cut:
        """Those that have `owners`, which is asked once for all that must get the same answer."""
        members = len(self.process_set.ranks or ())
        if members < 2:
            return []
        groups = {id(tensor): (at.group.ranks, at.group.siblings) for tensor, at in all_shards()}
        keys = [(groups.get(id(param)), min(param.numel(), members)) for param in params]
        owners = {key: self.owners(p) for key, p in dict(zip(keys, params, strict=True)).items()}
        return [(p, among) for p, key in zip(params, keys, strict=True) if (among := owners[key])]


@functools.cache
def _keep_in_copies() -> None:
    """torch leaves hooks out of a copy or a pickle, whose slices would then pass for the whole."""

    def with_sharding(get_state: Callable[..., Any], optimizer: Optimizer) -> Any:
        state = get_state(optimizer)
        if sharding := sharding_of(optimizer):
            state = state | {_SAVE_HOOKS: OrderedDict(sharding=sharding)}
            if _runtime.is_initialized() and _has_slices(optimizer):
                state[_COPIED_ON] = getattr(optimizer, _COPIED_ON, _runtime.rank())
        return state

    _patches.wrap(Optimizer, "__getstate__", with_sharding)


def _has_slices(optimizer: Optimizer) -> bool:
    return any(
        looks_like_slice(value, param)
        for param in parameters_of(optimizer)
        for value in optimizer.state.get(param, {}).values()
    )


def _check_holder(optimizer: Optimizer) -> None:
    holder = getattr(optimizer, _COPIED_ON, None)
    if holder is not None and _has_slices(optimizer) and holder != _runtime.rank():
        problem = (
            f"this is a copy of rank {holder}'s optimizer, and holds that rank's slice of the "
            "state. Call consolidate_state_dict() on every rank before saving or copying it."
        )
        raise ValueError(explain("shard_state", problem))
