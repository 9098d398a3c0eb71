"""One step of an optimizer on this rank's slices.

For the step, a *stand-in* takes each cut parameter's place in the optimizer: its slice, or the run
that the slice is part of. Stand-ins last for one step, so no gradient is kept.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from hvd._process_set import engine_of
from hvd.torch._sharding.elementwise import parameters_of
from hvd.torch._sharding.layout import Layout
from hvd.torch._sharding.packs import gather_packs
from hvd.torch._sharding.runs import Entry
from hvd.torch._sharding.slices import gather_into

GATHER: Final = "shard_state.parameters"
STEP_HOOKS: Final = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"


def step_slices(optimizer: Optimizer, plain_step: Callable[[], Any], layout: Layout) -> Any:
    """Run `plain_step` on stand-ins, then gather the parameters that it stepped."""
    for among in layout.packs | layout.large:
        # If a rank has joined, a gather raises. That must come before any slice changes.
        engine_of(among, "allgather").run("allgather", [np.empty(0)], None, GATHER)
    with torch.no_grad():
        stand_ins, state = _stand_ins(optimizer, layout)
    with _swapped(optimizer, stand_ins, state, layout.ids_in_runs):
        result = plain_step()
        state = optimizer.state
    with torch.no_grad():
        _keep_state(optimizer, layout, stand_ins, state)
        for among, packs in layout.packs.items():
            gather_packs(packs, GATHER, among)
        for among, params in layout.large.items():
            gather_into([(param, stand_ins[id(param)]) for param in params], GATHER, among)
    return result


def _stand_ins(optimizer: Optimizer, layout: Layout) -> tuple[dict[int, Tensor], dict[Any, Entry]]:
    """Each by its parameter's id, a run's by its first; and the state to go with them."""
    for packs in layout.packs.values():
        for pack in packs:
            pack.refresh()
    stand_ins: dict[int, Any] = {}
    grads = []
    for param, span, packed in layout.singles:
        own = Tensor.detach(param).flatten()[span] if packed is None else packed.detach()
        stand_ins[id(param)] = own
        grads.append(param.grad.detach().to_dense().flatten()[span])  # type: ignore[union-attr]
    state = {
        stand_ins.get(id(key), key): entry
        for key, entry in optimizer.state.items()
        if id(key) not in layout.ids_in_runs
    }
    for run in layout.runs:
        flat, grad, state[flat] = run.joined(optimizer.state)
        stand_ins[id(run.params[0])] = flat
        grads.append(grad)
    for stand_in, grad in zip(stand_ins.values(), grads, strict=True):
        if grad.dtype is not stand_in.dtype:
            stand_in.grad_dtype = grad.dtype
        stand_in.grad = grad
    return stand_ins, state


@contextmanager
def _swapped(
    optimizer: Optimizer, stand_ins: dict[int, Tensor], state: dict[Any, Entry], absent: set[int]
) -> Iterator[None]:
    """Within this, the optimizer has the stand-ins and their `state`, and no hooks."""
    lists = [(group, group["params"]) for group in optimizer.param_groups]
    before = {name: getattr(optimizer, name) for name in ("state", *STEP_HOOKS)}
    try:
        vars(optimizer).update({name: OrderedDict() for name in STEP_HOOKS})
        optimizer.state = defaultdict(dict, state)
        for group, params in lists:
            present = [p for p in params if id(p) in stand_ins or id(p) not in absent]
            group["params"] = [stand_ins.get(id(param), param) for param in present]
        yield
    finally:
        for group, params in lists:
            group["params"] = params
        vars(optimizer).update(before)


def _keep_state(
    optimizer: Optimizer, layout: Layout, stand_ins: dict[int, Tensor], stepped: dict[Any, Entry]
) -> None:
    """Hand the stand-ins' state, and the runs' new values, to their parameters."""
    state = optimizer.state
    new: dict[Any, Entry] = {}
    for run in layout.runs:
        flat = stand_ins[id(run.params[0])]
        new.update(run.split(flat, stepped.pop(flat), state))
    params = {id(stand_ins[id(param)]): param for param, _, _ in layout.singles}
    for stand_in, entry in stepped.items():
        if state.get(key := params.get(id(stand_in), stand_in)) is not entry:
            new[key] = entry
    if new:  # in the order of the parameters, as the plain optimizer adds them
        state.update({p: new[p] for p in parameters_of(optimizer) if p in new} | new)
