"""Whole tensors that act on split activations, as a norm of each attention head does.

The gradient that reaches one from a split activation is only this member's part. So the layer that
takes the activation walks autograd's graph back to the column layers, and has the members sum their
gradients on each edge that leads to something whole. Each node is visited once.

The sum comes as late as it can, since a member may have used only its own slice of the tensor. But
it must come before the parts meet a whole gradient, so a column layer marks its input's ancestors.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from hvd import _collectives
from hvd._common import explain, ops
from hvd.parallel._base import primitives
from hvd.parallel._base.checks import collective
from hvd.torch._sharding import Group, placement_of

# In a node's metadata.
_VISITED = "hvd.visited"
_SHARED = "hvd.shared"  # with an output's number, if it is known of that one alone


def mark_shared(copy: Tensor) -> None:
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


def sum_partial_gradients(split: Tensor, group: Group, label: str) -> None:
    if group.size == 1 or not torch.is_grad_enabled():
        return
    # With each node, whether it lies behind a Python function, such as a compiled graph. That may
    # also have computed with whole tensors alone, or sum its gradients itself.
    stack: list[tuple[Any, bool]] = [(split.grad_fn, False)]
    while stack:
        node, is_doubtful = stack.pop()
        if node is None or _VISITED in node.metadata or primitives.takes_parts(node):
            continue
        node.metadata[_VISITED] = True
        is_doubtful |= isinstance(node, BackwardCFunction)
        edges = []
        for edge, (source, output) in enumerate(node.next_functions):
            if source is not None and _is_whole(source, output):
                edges.append(edge)
            else:
                stack.append((source, is_doubtful))
        if edges:
            node.register_hook(partial(_summed, group, label, edges, is_doubtful))


def _is_whole(node: Any, output: int) -> bool:
    leaf = getattr(node, "variable", None)
    if isinstance(leaf, nn.Parameter):
        return placement_of(leaf) is None
    marks = node.metadata
    return _SHARED in marks or (_SHARED, output) in marks or primitives.joins_parts(node)


def _summed(
    group: Group, label: str, edges: list[int], is_doubtful: bool, grads: Any, _: Any
) -> tuple[Tensor | None, ...]:
    totals = list(grads)
    for edge in edges:
        if (grad := grads[edge]) is None:
            continue
        total = collective(_collectives.allreduce, group, grad.detach(), op=ops.Sum)
        if is_doubtful and _is_alike(group, grad.detach(), total):
            continue
        if torch.is_grad_enabled():
            problem = (
                f"a whole tensor of shape {tuple(grad.shape)} acts on this layer's split input, "
                "where it has no second derivative. Drop create_graph, or gather that input."
            )
            raise RuntimeError(explain(label, problem))
        totals[edge] = total
    return tuple(totals)


def _is_alike(group: Group, grad: Tensor, total: Tensor) -> bool:
    """Whether the members' gradients are equal but for rounding, as whole ones are."""
    differs = torch.dist(grad, total / group.size) > 0.02 * grad.norm()
    return not collective(_collectives.allreduce, group, int(differs), op=ops.Max)
