"""Gradients behind a Python function, such as a compiled graph, whose results may be of any kind.

Its results are all sent parts. If some other gradient joins those, it is a *stray*, which no sum
can count once. The function may also have summed by itself.
"""

from typing import Any

import torch
from torch import Tensor

from hvd import _collectives
from hvd._common import explain, ops
from hvd._process_set import engine_of, global_process_set
from hvd.parallel._base import primitives
from hvd.parallel._base.checks import collective
from hvd.parallel._base.roles import (
    BEFORE,
    SENT,
    SHARED,
    SPLIT,
    STRAY,
    Marks,
    Walk,
)

# As a part of a gradient's norm. Less could take bfloat16's rounding for a difference.
_ROUNDING = 0.02


def note_sent(marks: Marks, ends: dict[int, tuple[Marks, int]], grads: Any, _: Any) -> None:
    for edge, (theirs, output) in ends.items():
        if (grad := grads[edge]) is not None:
            earlier = theirs[SENT][output]
            theirs[SENT][output] = grad.detach() if earlier is None else earlier + grad.detach()
            if STRAY in marks and edge not in marks.get(SPLIT, ()):
                theirs.setdefault(STRAY, set()).add(output)


def note_received(walk: Walk, marks: Marks, is_compiled: bool, grads: Any) -> tuple[Any, ...]:
    """Note the outputs whose gradients are more than walked nodes have sent."""
    sent, results = marks[SENT], list(grads)
    marks[SENT] = dict.fromkeys(sent)
    for output, grad in enumerate(grads):
        if grad is None:
            continue
        if (known := sent.get(output)) is not None:
            is_stray = not (grad.is_set_to(known) or torch.allclose(grad, known, 0, 0, True))
        elif is_compiled and (SHARED, output) in marks:
            # It sums nothing and has no hidden parameters, so the whole can be made parts.
            results[output], is_stray = grad / walk.group.size, False
        else:
            is_stray = bool(grad.any())
        if is_stray:
            marks.setdefault(STRAY, set()).add(output)
    return tuple(results)


def _counts(walk: Walk) -> tuple[int, int]:
    sets = walk.group.process_set, global_process_set
    messages = sum(engine_of(each, walk.label).counters["round_messages"] for each in sets)
    return messages, primitives.whole_gradients()


def note_entry(walk: Walk, marks: Marks, _: Any) -> None:
    marks[BEFORE] = _counts(walk)


def note_exit(walk: Walk, marks: Marks, *_: Any) -> None:
    (messages, sums), (messages_before, sums_before) = _counts(walk), marks.pop(BEFORE)
    walk.has_exchanged |= messages > messages_before
    if sums > sums_before:  # it holds a parallel layer
        marks.setdefault(STRAY, set())


def is_whole(walk: Walk, grad: Tensor, is_behind: bool, is_stray: bool) -> bool:
    """Whether `grad` is whole already, and not a part. All members raise if that cannot be told.

    It is whole if a function has exchanged messages, and the members have the same bits.
    Cost: one small allreduce, and behind a function of the user's another and a broadcast.
    """
    group = walk.group

    def greatest(*values: Any) -> Any:
        own = torch.tensor([int(value) for value in values], device="cpu")
        return collective(_collectives.allreduce, group, own, op=ops.Max).tolist()

    size = grad.numel()
    most, negated_least, is_stray, has_exchanged = greatest(
        size, -size, is_stray, walk.has_exchanged
    )
    if not is_stray and (not is_behind or most != -negated_least):
        return False
    if most == -negated_least:  # or each member has taken its own slice
        values = grad.flatten()
        first = collective(_collectives.broadcast, group, values, group.ranks[0])
        is_nonzero, has_overflowed, differs, is_far = greatest(
            values.any(),
            not values.isfinite().all(),
            not torch.equal(values, first),
            torch.dist(values, first) > _ROUNDING * first.norm(),
        )
        if has_overflowed or not is_nonzero:  # which a sum leaves so
            return False
        if has_exchanged and not differs:
            return True
        if differs and not is_stray and (is_far or not has_exchanged):
            return False
    cause = (
        "has a result that serves both split and whole activations, or results of both kinds"
        if is_stray
        else "gives the members gradients so alike that it may have summed them"
    )
    problem = (
        f"a whole tensor of shape {tuple(grad.shape)} reaches this layer's split input through an "
        f"autograd.Function or a compiled graph that {cause}. So its gradient cannot be counted "
        "once. Apply the tensor outside the function, or return whole and split results from "
        "separate functions. A function that sums by itself must use hvd.allreduce."
    )
    raise RuntimeError(explain(walk.label, problem))
