"""DistributedOptimizer: any torch optimizer, stepping on gradients reduced over the ranks."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from hvd import _collectives, _runtime
from hvd._common import ops
from hvd._compression import Compression
from hvd._gradients import checked_groups, groups_asked_for
from hvd._process_set import ProcessSet, global_process_set
from hvd.torch import _optimizer, _patches
from hvd.torch._optimizer import (
    OPERATION,
    AdasumStepper,
    Options,
    Pairing,
    Reducers,
    bad_argument,
    has_peers,
)
from hvd.torch._sharding import (
    Sharding,
    base_class,
    has_step_hooks,
    parameters_of,
    shard,
    sharding_of,
    share_overflow,
)

__all__ = ["DistributedOptimizer"]


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = ops.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[torch.Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    shard_state: bool = False,
) -> Any:
    """Wrap a torch optimizer so that it steps on gradients reduced over the ranks.

    The result is of a subclass of the optimizer's class, and shares its groups and state. Dense
    gradients are reduced in place, in buckets, as backward completes them, and a read of `.grad`
    waits for the result. A missing gradient counts as zeros.

    - `named_parameters` gives the names that pair gradients across ranks and appear in errors and
      timelines; by default they are paired by position. A name's later use in the job gets a
      suffix, as in `0.weight#2`.
    - `compression` applies to dense gradients: `Compression.fp16`, `Compression.bf16` or your own.
    - `backward_passes_per_step` is the pass after which gradients are sent. Passes are summed, and
      a step may follow any number of them.
    - `op` may also be `Sum`, `Min`, `Max` or `Product`; with the last three, a pass after a read of
      `.grad` raises. With `Adasum` each rank steps on its own gradients and the updates are
      combined, which takes a copy of the parameters.
    - `gradient_predivide_factor` divides before `Average`'s sum, and multiplies after it.
    - `groups` is a number of buckets, or lists of parameters that travel together. By default a
      bucket has 1 MiB, or 25 MiB under NCCL. `num_groups` is its deprecated form.
    - `sparse_as_dense` sends sparse gradients as dense ones, and makes the result sparse again.
      Otherwise they travel sparse, unless some rank's is dense.
    - Ranks outside `process_set` step on their own gradients.
    - With `shard_state`, each of n ranks keeps and steps 1/n of an elementwise optimizer's state.

    A shard of a parallel layer is reduced among its replicas, and with `Sum` a group's batch counts
    once. `op`, `process_set` (except with `shard_state`), `backward_passes_per_step`,
    `gradient_predivide_factor` and `sparse_as_dense` are also attributes, which all ranks may
    assign between steps. The optimizer has these methods:

    - `step(closure=None)` reduces after each call of the closure, and gives LBFGS the reduced loss.
      It raises `AssertionError` on all ranks if they have changed or dropped gradients differently.
      A rank that has run no pass and read nothing takes the others' gradients.
    - `synchronize()` finishes the reduction, on all ranks together. Nothing is reduced twice.
    - `skip_synchronize()` is a context in which `step` relies on that call, and does not compare
      the ranks' gradients.
    - `consolidate_state_dict()`, on all ranks, makes sharded state whole until the next step.
    - `set_backward_passes_per_step(passes)` assigns that attribute.
    """
    if not isinstance(optimizer, Optimizer):
        raise bad_argument(f"got a {type(optimizer).__qualname__}. Pass an Optimizer.", TypeError)
    groups = groups_asked_for(groups, num_groups, stacklevel=2)
    options = Options(
        _optimizer.checked_names(optimizer, named_parameters),
        compression,
        backward_passes_per_step,
        op,
        gradient_predivide_factor,
        checked_groups(OPERATION, groups, torch.is_tensor),
        sparse_as_dense,
        process_set,
        shard_state or sharding_of(optimizer) is not None,
    )
    options.check(optimizer)
    wrapped = _blank(base_class(optimizer))
    # A scheduler puts a `step` on the instance, which would hide ours.
    vars(wrapped).update({key: value for key, value in vars(optimizer).items() if key != "step"})
    wrapped._distribute(options, optimizer)
    wrapped._follow()
    _collectives.register_optimizer(wrapped)
    return wrapped


def _option(name: str) -> Any:
    return property(
        lambda self: getattr(self._options, name),
        lambda self, value: self._assign(name, value),
    )


class _Distributed(Optimizer):
    """What is mixed into the optimizer's own class."""

    _base_class: Any
    _skips: bool

    backward_passes_per_step = _option("backward_passes_per_step")
    gradient_predivide_factor = _option("gradient_predivide_factor")
    op = _option("op")
    process_set = _option("process_set")
    sparse_as_dense = _option("sparse_as_dense")
    _parameter_names = _option("names")

    def synchronize(self) -> None:
        """Finish reducing the gradients, once every rank has called this."""
        if not self._follow():
            self._reduce(exposes=True)

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Within this, `step` relies on an earlier `synchronize`."""
        if self._follow():
            problem = "Adasum combines updates within step(). Drop skip_synchronize()."
            raise bad_argument(problem, AssertionError)
        before, self._skips = self._skips, True
        try:
            yield
        finally:
            self._skips = before

    def step(self, closure: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Step on the reduced gradients. Those of a `closure` are reduced after each call."""
        adasum, sharding, loss, whole = self._follow(), self._sharding, None, True
        if closure is not None and sharding is None:
            args = (self._reducing(closure), *args)
        elif args:
            args = (None, *args)
        base_step = functools.partial(super().step, *args, **kwargs)
        try:
            if adasum:
                self._pairing.check(adasum.name(self), self.process_set)
                result = adasum.step(self, base_step)
            elif sharding is not None:
                with torch.enable_grad():
                    loss = closure and closure()
                whole = self._reduce_for_step()
                result = sharding.step(self, base_step)
            else:
                if closure is None:
                    self._reduce_for_step()
                result = base_step()
        finally:
            for reducer in self._reducers:
                reducer.end_step(self, whole)
        self._note_step()
        return result if loss is None else loss

    step.hooked = True  # type: ignore[attr-defined]  # or torch would run step hooks twice

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """As in torch. Gradients that are in flight are dropped."""
        _optimizer.zero(parameters_of(self), super().zero_grad, *args, **kwargs)
        self._follow()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._follow()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        result = super().load_state_dict(*args, **kwargs)
        self._restart_count()
        # Loading makes new groups, which a scheduler built on the original must get too.
        loaded = {k: value for k, value in vars(self).items() if k in ("param_groups", "state")}
        for original in self._originals:
            vars(original).update(loaded)
        return result

    def consolidate_state_dict(self) -> None:
        """On every rank: make sharded state whole, for `state_dict()`, until the next step."""
        if self._sharding is not None:
            self._sharding.consolidate(self)

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Change after how many passes a gradient is sent, and count them afresh."""
        self.backward_passes_per_step = passes

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = {key: value for key, value in self.__getstate__().items() if key not in _OURS}
        return _restored, (self._base_class, state, self._options)

    def _distribute(self, options: Options, original: Optimizer | None) -> None:
        self._sharding: Sharding | None = None
        if options.shard_state:
            self._sharding = shard(OPERATION, self, options.process_set)
        earlier = getattr(original, "_originals", [])
        self._originals: list[Optimizer] = [] if original is None else [*earlier, original]
        self._options = options
        self._reducers = Reducers(self, options)
        self._pairing = Pairing(self)
        # A program that drops the wrapper and steps the original still gets reduced gradients.
        weakref.finalize([*self._originals, self][0], self._reducers.close).atexit = False
        self._adasum: AdasumStepper | None = None
        self._skips = False
        _patches.install()

    def _assign(self, name: str, value: Any) -> None:
        """Change an option, under the rules that it had as an argument."""
        changed = dataclasses.replace(self._options, **{name: value})
        changed.check(self)
        reroutes = (changed.op, changed.process_set) != (self.op, self.process_set)
        if reroutes and any(reducer.has_started for reducer in self._reducers):
            raise bad_argument(
                f"{name} cannot change once gradients are sent. Assign it after step()."
            )
        if self._sharding is not None and changed.process_set is not self.process_set:
            raise bad_argument(
                "with shard_state, process_set cannot change. Build another optimizer."
            )
        if name == "backward_passes_per_step":  # which the reducers can take as they are
            self._options.backward_passes_per_step = changed.backward_passes_per_step
            self._restart_count()
        else:
            self._options, self._adasum = changed, None
            self._reducers.change(changed)
            self._follow()

    def _restart_count(self) -> None:
        for reducer in self._reducers:
            reducer.restart_count()

    def _follow(self) -> AdasumStepper | None:
        """Catch up with the parameters and the job. Returns what steps, if Adasum does."""
        if self.op != ops.Adasum:
            self._reducers.follow(self)
        elif _runtime.size() == 1:
            self._adasum = None
        elif self._adasum is None:
            self._adasum = AdasumStepper(self, self._options)
        return self._adasum

    def _reduce(self, whole: bool = True, exposes: bool = False) -> bool:
        """Returns whether the gradients are whole, and not only this rank's slices."""
        wholes = [reducer.synchronize(self, whole, exposes) for reducer in self._reducers]
        # Only now, since a rank that reads a gradient early waits for the others' reduction.
        self._pairing.check(self._reducers.names, self.process_set)
        return all(wholes)

    def _reduce_for_step(self) -> bool:
        if self._skips and not any(reducer.is_unsettled for reducer in self._reducers):
            return True
        sliced = self._sharding and not has_step_hooks(self) and not self._reducers.are_shared()
        return self._reduce(whole=not sliced)

    def _reducing(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        for reducer in self._reducers:
            reducer.watch()  # it may be called again

        def run() -> Any:
            loss = closure()
            if self._adasum:
                return loss
            self._reduce_for_step()
            if _optimizer.steers_by_loss(self._base_class) and has_peers(self.process_set):
                local = loss.detach() if isinstance(loss, torch.Tensor) else loss
                return _collectives.allreduce(
                    local, name="loss", op=self.op, process_set=self.process_set
                )
            return loss

        return run

    def _note_step(self) -> None:
        for original in self._originals:
            # A scheduler warns unless it sees that its own optimizer has stepped.
            vars(original)["_opt_called"] = True
            if "_step_count" in vars(original):
                vars(original)["_step_count"] += 1

    def _around_unscaling(
        self, unscale: Callable[[], dict[Any, torch.Tensor]]
    ) -> dict[Any, torch.Tensor]:
        """Run a GradScaler's `unscale`, which returns flags for infinities found."""
        adasum = self._follow()
        if not adasum and not self._skips:
            self._reduce(exposes=True)
        flags = unscale()
        # Only gradients that are the same on all ranks give all the same flags.
        if adasum:
            share_overflow(flags, self.process_set)
        return flags


_OURS = {
    "_adasum",
    "_options",
    "_originals",
    "_pairing",
    "_reducers",
    "_sharding",
    "_skips",
    "step",
}


@functools.cache
def _distributed_class(base: type[Optimizer]) -> type[_Distributed]:
    # Lightning recognises the wrapper by this module name.
    members = {"__module__": "horovod.torch.optimizer", "_base_class": base}
    return type(base.__name__, (_Distributed, base), members)


def _blank(base: Any) -> _Distributed:
    return object.__new__(_distributed_class(base))


def _restored(base: type[Optimizer], state: dict[str, Any], options: Options) -> _Distributed:
    optimizer = _blank(base)
    optimizer.__setstate__(state)
    optimizer._distribute(options, None)
    if options.op != ops.Adasum:
        optimizer._reducers.sleep(optimizer)
    return optimizer
