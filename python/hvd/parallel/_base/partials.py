"""Whole tensors that act on split activations, as a norm of each attention head does.

The gradient that reaches one from a split activation is only this member's part. So the layer that
takes the activation walks autograd's graph back to the column layers, and has the members sum their
gradients on each edge that leads to something whole. Each node is visited once.

The sum comes as late as it can, since a member may have used only its own slice of the tensor. On
the way there, the parts may meet a whole gradient, which must count once. So among nodes that are
computed from whole tensors alone, a part travels multiplied by the group's size, and the members
take the mean. To end the walk early, a column layer marks its input's ancestors as whole.

A Python function, such as a compiled graph, is one node whose results may be split or whole:
strays.py says when its gradients are refused.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from hvd import _collectives
from hvd._common import explain, ops
from hvd.parallel._base import agreement, leaves, primitives, recomputation, strays
from hvd.parallel._base.checks import collective
from hvd.parallel._base.randomness import SplitActivation
from hvd.parallel._base.roles import (
    INSIDE,
    ROLE,
    SENT,
    SHARED,
    SPLIT,
    STRAY,
    WHOLE_VALUED,
    Marks,
    Role,
    Walk,
    is_checkpoint,
    is_compiled,
    may_sum,
    own_role,
    role_of,
)
from hvd.torch._sharding import Group, placement_of

_Edges = dict[int, Any]  # the role of each edge's other end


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
            node.metadata[SHARED, output] = True
        elif node is not None and SHARED not in node.metadata:
            node.metadata[SHARED] = True
            stack += node.next_functions


def summing_parts(split: Tensor, group: Group, label: str) -> Tensor:
    """An alias of `split`, through which whole tensors get their whole gradients."""
    if group.size == 1:
        return split
    recomputation.follow_unpacking()
    if not torch.is_grad_enabled():  # as in a reentrant checkpoint
        recomputation.follow_nested_backward()
    return _walked(Walk(group, label), split)


def _walked(walk: Walk, split: Tensor, is_behind: bool = False, is_stray: bool = False) -> Tensor:
    if not (split.requires_grad and torch.is_grad_enabled()):
        return split
    alias = split.view_as(split)
    start: Any = alias.grad_fn
    if is_stray:
        start.metadata[STRAY] = {0}
    around = recomputation.recomputing()
    asks_leaves = recomputation.is_outermost(around)
    # With whether it lies behind a function of the user's, and the checkpoints that it lies in.
    wholes, stack = [], [(start, is_behind, around)]
    while stack:
        node, is_behind, around = stack[-1]
        ends = [recomputation.outside(walk, source, around) for source in node.next_functions]
        sources = [source for source, _ in ends]
        roles = {edge: role_of(*source) for edge, source in enumerate(sources) if source[0]}
        if unseen := [edge for edge in roles if roles[edge] is None]:
            is_behind |= may_sum(node)
            stack += [(sources[edge][0], is_behind, ends[edge][1]) for edge in unseen]
            continue
        is_new = ROLE not in node.metadata  # or it was reached by two ways
        if is_new and asks_leaves and leaves.find_whole(walk, node, roles):
            continue
        stack.pop()
        if not is_new:
            continue
        node.metadata[ROLE] = Role.PART if node is start else own_role(node, set(roles.values()))
        wholes += _hook(walk, node, sources, roles, is_behind)
    for number, param in enumerate(getattr(whole, "variable", None) for whole in wholes):
        if isinstance(param, nn.Parameter) and not placement_of(param):
            agreement.note_parameter(walk.group, walk.label, number, param)
    return alias


def _hook(walk: Walk, node: Any, sources: list[Any], roles: _Edges, is_behind: bool) -> list[Any]:
    """Prepare a node that has its role for backward. Returns the sources that it converts for."""
    marks, is_users = node.metadata, may_sum(node)
    if marks[ROLE] is Role.OPAQUE:
        marks[SENT] = {}
        node.register_prehook(partial(strays.note_received, walk, marks, is_compiled(node)))
    if is_users:
        node.register_prehook(partial(strays.note_entry, walk, marks))
        node.register_hook(partial(strays.note_exit, walk, marks))
    if opaque := {edge: sources[edge] for edge in roles if roles[edge] is Role.OPAQUE}:
        ends = {edge: (source.metadata, output) for edge, (source, output) in opaque.items()}
        for theirs, output in ends.values():
            theirs[SENT].setdefault(output, None)
        node.register_hook(partial(strays.note_sent, marks, ends))
    if is_users and is_checkpoint(node):
        node.run_function = partial(_recomputed, node.run_function, walk, marks, roles, is_behind)
        return []
    if is_users:
        marks[INSIDE] = partial(_walked, walk, is_behind=is_behind)
        recomputation.follow_nested_backward()
    if edges := {e: r for e, r in roles.items() if r in WHOLE_VALUED and r is not marks[ROLE]}:
        node.register_hook(partial(_converted, walk, marks, edges, is_behind or is_users))
    return [sources[edge][0] for edge in edges]


def _recomputed(
    function: Any,
    walk: Walk,
    marks: Marks,
    roles: _Edges,
    is_behind: bool,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Go on with the walk inside a checkpoint, whose inputs have the `roles` that they had."""
    inputs, edges, running = list(args), {}, torch._C._current_autograd_node()
    tensors = [index for index, arg in enumerate(args) if isinstance(arg, Tensor)]
    for position, index in enumerate(tensors):
        if (arg := args[index]).requires_grad:
            found = recomputation.edge_of(running, arg)
            edges[edge := position if found is None else found] = arg
            if roles.get(edge) in WHOLE_VALUED:
                inputs[index] = arg.view_as(arg)
                inputs[index].grad_fn.metadata[ROLE] = roles[edge]
    outputs = function(*inputs, **kwargs)
    marks[SPLIT] = {edge for edge, arg in edges.items() if type(arg) is SplitActivation}
    results = [outputs] if isinstance(outputs, Tensor) else list(outputs)
    for index, output in enumerate(results):
        if type(output) is SplitActivation:
            results[index] = _walked(walk, output, is_behind)
        elif index in marks[SENT]:
            results[index] = _walked(walk, output, True, index in marks.get(STRAY, ()))
    return results[0] if isinstance(outputs, Tensor) else tuple(results)


def _converted(
    walk: Walk, marks: Marks, edges: _Edges, is_behind: bool, grads: Any, _: Any
) -> tuple[Tensor | None, ...]:
    """The gradients that leave a node, each as its edge's other end expects it."""
    group, own, results = walk.group, marks[ROLE], list(grads)
    if torch.is_grad_enabled():  # even if this pass leaves it out, the next may not
        problem = (
            "a whole tensor acts on this layer's split input, where it has no second derivative. "
            "Drop create_graph, or gather that input."
        )
        raise RuntimeError(explain(walk.label, problem))
    is_in_doubt = own is not Role.MEAN and (is_behind or own is Role.OPAQUE or STRAY in marks)
    for edge, wanted in edges.items():
        if (grad := grads[edge]) is None:
            continue
        if is_in_doubt and strays.is_whole(walk, grad.detach(), is_behind, STRAY in marks):
            continue
        if wanted is Role.MEAN:
            results[edge] = grad * group.size
        else:  # divided first, since another member's node may have the other role
            part = grad / group.size if own is Role.MEAN else grad
            results[edge] = collective(_collectives.allreduce, group, part, op=ops.Sum)
    return tuple(results)
