"""Whole tensors that act on split activations, as a norm of each attention head does.

The gradient that reaches one from a split activation is only this member's part. So the layer that
takes the activation walks autograd's graph back to the column layers, and has the members sum their
gradients on each edge that leads to something whole. Each node is visited once.

The sum comes as late as it can, since a member may have used only its own slice of the tensor. On
the way there, the parts may meet a whole gradient, which must count once. So among nodes that are
computed from whole tensors alone, a part travels multiplied by the group's size, and the members
take the mean. To end the walk early, a column layer marks its input's ancestors as whole.

A Python function, such as a compiled graph, is one node whose results may be split or whole. They
are all sent parts. If some other gradient joins those, it is a stray, which no sum can count once:
see `_is_whole` for when that is refused.
"""

import enum
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from hvd import _collectives
from hvd._common import explain, ops
from hvd._process_set import engine_of, global_process_set
from hvd.parallel._base import agreement, primitives
from hvd.parallel._base.checks import collective
from hvd.parallel._base.randomness import SplitActivation
from hvd.torch._patches import wrap
from hvd.torch._sharding import Group, placement_of

# In a node's metadata. Hooks hold that, since one that held its node would never be freed.
_Marks = dict[object, Any]
_ROLE = "hvd.role"
_SHARED = "hvd.shared"  # with an output's number, if it is known of that one alone
_SENT = "hvd.sent"  # by an output's number, the sum of what walked nodes have sent it
_STRAY = "hvd.stray"  # the numbers of the outputs whose gradients may have a whole term
_SPLIT = "hvd.split"  # the edges of a checkpoint's split inputs, which no stray reaches
_INSIDE = "hvd.inside"  # how to walk a graph that a function's backward builds
_BEFORE = "hvd.before"  # the counts of messages and of sums, as a function's backward began

# As a part of a gradient's norm. Less could take bfloat16's rounding for a difference.
_ROUNDING = 0.02

# The functions, innermost first, that are in a backward pass of their own.
_enclosing: ContextVar[tuple[Any, ...]] = ContextVar("enclosing", default=())


class _Role(enum.Enum):
    """What a node expects of its gradient."""

    WHOLE = enum.auto()  # that it is whole
    MEAN = enum.auto()  # that the mean of the members' is
    PART = enum.auto()  # only that it is this member's own
    OPAQUE = enum.auto()  # a part too, but it comes of a function and its value may be whole


_WHOLE_VALUED = _Role.WHOLE, _Role.MEAN
_Edges = dict[int, Any]  # the role of each edge's other end


class _Walk:
    """The way back from one split activation."""

    def __init__(self, group: Group, label: str) -> None:
        self.group, self.label = group, label
        self.has_exchanged = False  # whether a function on it may have summed by itself


def shared_copy(shared: Tensor, group: Group) -> Tensor:
    """`primitives.copy`, once for the column layers that take the same input, as Q, K and V do.

    Their gradients then meet before the allreduce, so that one serves them all.
    """
    if group.size == 1 or not (shared.requires_grad and torch.is_grad_enabled()):
        return shared
    copies, key = agreement.copies(group), (id(shared), shared._version)
    if key not in copies:
        copies.clear()
        copies[key] = shared, primitives.copy(shared, group)
        _mark_shared(copies[key][1])
    return copies[key][1]


def _mark_shared(copy: Tensor) -> None:
    """Note that all members have what led to this result of `primitives.copy`."""
    start: Any = copy.grad_fn
    stack = list(start.next_functions) if primitives.takes_parts(start) else []
    while stack:
        node, output = stack.pop()
        if isinstance(node, BackwardCFunction):  # whose inputs and other outputs may be split
            node.metadata[_SHARED, output] = True
        elif node is not None and _SHARED not in node.metadata:
            node.metadata[_SHARED] = True
            stack += node.next_functions


def summing_parts(split: Tensor, group: Group, label: str) -> Tensor:
    """An alias of `split`, through which whole tensors get their whole gradients."""
    if group.size == 1:
        return split
    if not torch.is_grad_enabled():  # as in a reentrant checkpoint
        _follow_nested_backward()
    return _walked(_Walk(group, label), split)


def _walked(walk: _Walk, split: Tensor, is_behind: bool = False, is_stray: bool = False) -> Tensor:
    if not (split.requires_grad and torch.is_grad_enabled()):
        return split
    alias = split.view_as(split)
    start: Any = alias.grad_fn
    # With whether it lies behind a function of the user's, and the checkpoints that it lies in.
    params, stack = [], [(start, is_behind, _recomputing())]
    while stack:
        node, is_behind, around = stack[-1]
        is_function = isinstance(node, BackwardCFunction)
        may_sum = is_function and type(node).__name__ != "CompiledFunctionBackward"
        sources = node.next_functions
        if around:
            crossed = [_outside(walk, source, around) for source in sources]
            sources = [source for source, _ in crossed]
        roles = {edge: _role(*source) for edge, source in enumerate(sources) if source[0]}
        if unseen := [edge for edge in roles if roles[edge] is None]:
            for edge in unseen:
                stack.append((sources[edge][0], is_behind or may_sum, around and crossed[edge][1]))
            continue
        stack.pop()
        marks, kinds = node.metadata, list(roles.values())
        if _ROLE in marks:  # it was reached by two ways
            continue
        own = _Role.PART if node is start else _own_role(node, kinds, is_function, may_sum)
        marks[_ROLE] = own
        if node is start and is_stray:
            marks[_STRAY] = {0}
        if own is _Role.OPAQUE:
            marks[_SENT] = {}
            node.register_prehook(partial(_received, walk, marks, is_function and not may_sum))
        if may_sum:
            node.register_prehook(partial(_entered, walk, marks))
            node.register_hook(partial(_left, walk, marks))
            if not _is_checkpoint(node):
                marks[_INSIDE] = partial(_walked, walk, is_behind=is_behind)
                _follow_nested_backward()
        if _Role.OPAQUE in kinds:
            opaque = {edge: sources[edge] for edge in roles if roles[edge] is _Role.OPAQUE}
            ends = {edge: (source.metadata, output) for edge, (source, output) in opaque.items()}
            for theirs, output in ends.values():
                theirs[_SENT].setdefault(output, None)
            node.register_hook(partial(_sent, marks, ends))
        if may_sum and _is_checkpoint(node):
            given = [roles.get(edge) for edge in range(len(sources))]
            node.run_function = partial(
                _recomputed, node.run_function, walk, marks, given, is_behind
            )
        elif edges := {e: r for e, r in roles.items() if r is not own and r in _WHOLE_VALUED}:
            node.register_hook(partial(_converted, walk, marks, edges, is_behind or may_sum))
            params += [getattr(sources[edge][0], "variable", None) for edge in edges]
    for number, param in enumerate(params):
        if isinstance(param, nn.Parameter) and not placement_of(param):
            agreement.note_parameter(walk.group, walk.label, number, param)
    return alias


def _is_function(node: object) -> bool:
    return isinstance(node, BackwardCFunction)


def _is_checkpoint(node: Any) -> bool:
    """Whether it is a reentrant one, which has no graph yet. Most copy torch's name for this."""
    return hasattr(node, "run_function")


def _recomputing() -> list[Any]:
    """The functions, innermost first, whose backward calls the layers and that no walk has met."""
    running: Any = torch._C._current_autograd_node()
    if not _is_function(running):
        return []
    hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    if "_recomputation_hook" in repr(hooks(False)) if hooks else not _is_checkpoint(running):
        return []  # it may merely be unpacking what a non-reentrant checkpoint saved
    nodes: list[Any] = [running, *_enclosing.get()]
    return list(takewhile(lambda node: _ROLE not in node.metadata, nodes))


def _outside(walk: _Walk, source: Any, around: list[Any]) -> tuple[Any, list[Any]]:
    """An edge's end, or the origin of a checkpoint's detached input, and what lies round it."""
    leaf = getattr(source[0], "variable", None)
    if (
        not around
        or leaf is None
        or isinstance(leaf, nn.Parameter)
        or _SHARED in source[0].metadata
    ):
        return source, around
    with suppress(RuntimeError):  # within a non-reentrant checkpoint, they unpack only once
        inputs = list(zip(around[0].saved_tensors, around[0].next_functions, strict=False))
        for is_same in Tensor.is_set_to, Tensor.equal:  # offloading makes copies
            for saved, origin in inputs:
                if origin[0] and saved.dtype == leaf.dtype and is_same(saved, leaf):
                    return _outside(walk, origin, around[1:])
    origins = {
        (node, output)
        for node, output in around[0].next_functions
        if node and tuple(node._input_metadata[output].shape) == leaf.shape
    }
    if len(origins) > 1:
        problem = (
            f"this layer lies in a reentrant checkpoint whose inputs of shape {tuple(leaf.shape)} "
            "cannot be told apart, to find the whole tensors behind them. Pass use_reentrant=False."
        )
        raise RuntimeError(explain(walk.label, problem))
    return _outside(walk, origins.pop(), around[1:]) if origins else (source, around)


def _role(node: Any, output: int) -> _Role | None:
    """None if the walk has yet to find out."""
    leaf, marks = getattr(node, "variable", None), node.metadata
    if leaf is not None and isinstance(leaf, nn.Parameter):  # the second test alone is slow
        return _Role.PART if placement_of(leaf) else _Role.WHOLE
    if _SHARED in marks or (_SHARED, output) in marks or primitives.joins_parts(node):
        return _Role.WHOLE
    return _Role.PART if leaf is not None or primitives.takes_parts(node) else marks.get(_ROLE)


def _own_role(node: Any, sources: list[_Role | None], is_function: bool, may_sum: bool) -> _Role:
    if may_sum and _is_checkpoint(node):
        return _Role.OPAQUE
    if _Role.PART not in sources:
        return _Role.OPAQUE if may_sum or _Role.OPAQUE in sources else _Role.MEAN
    # Of several results, some may come of the whole inputs alone.
    if is_function and set(sources) != {_Role.PART}:
        outputs = getattr(node, "_input_metadata", None)  # which older releases lack
        return _Role.OPAQUE if outputs is None or len(outputs) > 1 else _Role.PART
    return _Role.PART


def _recomputed(
    function: Any, walk: _Walk, marks: _Marks, roles: list[Any], is_behind: bool, *args: Any
) -> tuple[Any, ...]:
    """Go on with the walk inside a checkpoint, whose inputs have the `roles` that they had."""
    inputs, remaining = list(args), iter(roles)
    for index, arg in enumerate(args):
        if isinstance(arg, Tensor) and (role := next(remaining, None)) in _WHOLE_VALUED:
            inputs[index] = arg.view_as(arg)
            inputs[index].grad_fn.metadata[_ROLE] = role
    outputs = function(*inputs)
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    marks[_SPLIT] = {edge for edge, arg in enumerate(tensors) if type(arg) is SplitActivation}
    results = [outputs] if isinstance(outputs, Tensor) else list(outputs)
    for index, output in enumerate(results):
        if type(output) is SplitActivation:
            results[index] = _walked(walk, output, is_behind)
        elif index in marks[_SENT]:
            results[index] = _walked(walk, output, True, index in marks.get(_STRAY, ()))
    return tuple(results)


@cache
def _follow_nested_backward() -> None:
    """A checkpoint without `run_function` shows what is in it only by calling `backward` again."""

    def backward(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        running: Any = torch._C._current_autograd_node()
        if not _is_function(running):
            return original(tensors, *args, **kwargs)
        if walked := running.metadata.get(_INSIDE):
            is_stray = _STRAY in running.metadata
            with torch.enable_grad():
                tensors = [
                    walked(each, is_stray=is_stray and type(each) is not SplitActivation)
                    for each in ([tensors] if isinstance(tensors, Tensor) else tensors)
                ]
        token = _enclosing.set((running, *_enclosing.get()))
        try:
            return original(tensors, *args, **kwargs)
        finally:
            _enclosing.reset(token)

    wrap(torch.autograd, "backward", backward)


def _sent(marks: _Marks, ends: dict[int, tuple[_Marks, int]], grads: Any, _: Any) -> None:
    for edge, (theirs, output) in ends.items():
        if (grad := grads[edge]) is not None:
            earlier = theirs[_SENT][output]
            theirs[_SENT][output] = grad.detach() if earlier is None else earlier + grad.detach()
            if _STRAY in marks and edge not in marks.get(_SPLIT, ()):
                theirs.setdefault(_STRAY, set()).add(output)


def _received(walk: _Walk, marks: _Marks, is_compiled: bool, grads: Any) -> tuple[Any, ...]:
    """Note the outputs whose gradients are more than walked nodes have sent."""
    sent, results = marks[_SENT], list(grads)
    marks[_SENT] = dict.fromkeys(sent)
    for output, grad in enumerate(grads):
        if grad is None:
            continue
        if (known := sent.get(output)) is not None:
            is_stray = not (grad.is_set_to(known) or torch.allclose(grad, known, 0, 0, True))
        elif is_compiled and (_SHARED, output) in marks:
            # It sums nothing and has no hidden parameters, so the whole can be made parts.
            results[output], is_stray = grad / walk.group.size, False
        else:
            is_stray = bool(grad.any())
        if is_stray:
            marks.setdefault(_STRAY, set()).add(output)
    return tuple(results)


def _counts(walk: _Walk) -> tuple[int, int]:
    sets = walk.group.process_set, global_process_set
    messages = sum(engine_of(each, walk.label).counters["round_messages"] for each in sets)
    return messages, primitives.whole_gradients()


def _entered(walk: _Walk, marks: _Marks, _: Any) -> None:
    marks[_BEFORE] = _counts(walk)


def _left(walk: _Walk, marks: _Marks, *_: Any) -> None:
    (messages, sums), (messages_before, sums_before) = _counts(walk), marks.pop(_BEFORE)
    walk.has_exchanged |= messages > messages_before
    if sums > sums_before:  # it holds a parallel layer
        marks.setdefault(_STRAY, set())


def _converted(
    walk: _Walk, marks: _Marks, edges: _Edges, is_behind: bool, grads: Any, _: Any
) -> tuple[Tensor | None, ...]:
    """The gradients that leave a node, each as its edge's other end expects it."""
    group, own, results = walk.group, marks[_ROLE], list(grads)
    is_in_doubt = own is not _Role.MEAN and (is_behind or own is _Role.OPAQUE or _STRAY in marks)
    for edge, wanted in edges.items():
        if (grad := grads[edge]) is None:
            continue
        if is_in_doubt and _is_whole(walk, grad.detach(), is_behind, _STRAY in marks):
            continue
        if wanted is _Role.MEAN:
            results[edge] = grad * group.size
            continue
        total = collective(_collectives.allreduce, group, grad.detach(), op=ops.Sum)
        if torch.is_grad_enabled():
            problem = (
                f"a whole tensor of shape {tuple(grad.shape)} acts on this layer's split input, "
                "where it has no second derivative. Drop create_graph, or gather that input."
            )
            raise RuntimeError(explain(walk.label, problem))
        results[edge] = total / group.size if own is _Role.MEAN else total
    return tuple(results)


def _is_whole(walk: _Walk, grad: Tensor, is_behind: bool, is_stray: bool) -> bool:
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
