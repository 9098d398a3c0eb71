"""Whole tensors that act on split activations, as a norm of each attention head does.

The gradient that reaches one from a split activation is only this member's part. So the layer that
takes the activation walks autograd's graph back to the column layers, and has the members sum their
gradients on each edge that leads to something whole. Each node is visited once.

The sum comes as late as it can, since a member may have used only its own slice of the tensor. On
the way there, the parts may meet a whole gradient, which must count once. So among nodes that are
computed from whole tensors alone, a part travels multiplied by the group's size, and the members
take the mean. To end the walk early, a column layer marks its input's ancestors as whole.

A Python function, such as a compiled graph, is one node that may compute both split and whole
outputs. `_Walk` says how its gradients are told apart.
"""

import enum
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from hvd import _collectives
from hvd._common import explain, ops
from hvd.parallel._base import agreement, primitives
from hvd.parallel._base.checks import collective
from hvd.parallel._base.randomness import SplitActivation
from hvd.torch._sharding import Group, placement_of

# In a node's metadata.
_ROLE = "hvd.role"
_SHARED = "hvd.shared"  # with an output's number, if it is known of that one alone
_REACHED = "hvd.reached"  # with the number of an output that acts on a split activation

# As a part of a gradient's norm. Less could take bfloat16's rounding for a difference.
_TOLERANCE = 0.02


class _Role(enum.Enum):
    """What a node expects of its gradient."""

    WHOLE = enum.auto()  # that it is whole
    MEAN = enum.auto()  # that the mean of the members' is
    PART = enum.auto()  # only that it is this member's own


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


class _Walk:
    """The way back from one split activation, and the Python functions on it that pass on parts.

    A compiled graph sums nothing itself. So if each of its outputs is known to get either a part or
    a whole gradient, dividing the whole ones among the members leaves only parts. Otherwise, and
    behind a function of the user's, the members take a gradient on which they agree to be whole.
    """

    def __init__(self, group: Group, label: str) -> None:
        self.group, self.label = group, label
        # Their metadata, since a node's hook that held the node would never be freed.
        self._functions: list[tuple[dict[object, Any], int]] = []

    def add_function(self, node: Any) -> None:
        outputs = len(getattr(node, "_input_metadata", ())) if _is_compiled(node) else 0
        self._functions.append((node.metadata, outputs))
        if outputs > 1:
            node.register_prehook(partial(self._divided, node.metadata))

    @cached_property
    def has_only_parts(self) -> bool:
        """Asked in backward, when all later layers have left their marks."""
        return all(
            outputs
            and all(((_SHARED, i) in marks) ^ ((_REACHED, i) in marks) for i in range(outputs))
            for marks, outputs in self._functions
        )

    def _divided(self, marks: dict[object, Any], grads: Any) -> tuple[Tensor | None, ...] | None:
        if not self.has_only_parts:
            return None
        return tuple(
            grad / self.group.size if grad is not None and (_SHARED, output) in marks else grad
            for output, grad in enumerate(grads)
        )


def summing_parts(split: Tensor, group: Group, label: str) -> Tensor:
    """An alias of `split`, through which whole tensors get their whole gradients."""
    if group.size == 1 or not (split.requires_grad and torch.is_grad_enabled()):
        return split
    alias, walk = split.view_as(split), _Walk(group, label)
    start, params = alias.grad_fn, []
    stack: list[tuple[Any, bool]] = [(start, False)]  # with whether it lies behind a function
    while stack:
        node, is_behind = stack[-1]
        is_function = isinstance(node, BackwardCFunction)
        is_behind |= is_function
        sources = node.next_functions
        roles = {edge: _role(*source) for edge, source in enumerate(sources) if source[0]}
        if unseen := [(sources[edge][0], is_behind) for edge in roles if roles[edge] is None]:
            stack += unseen
            continue
        stack.pop()
        if _ROLE in node.metadata:  # it was reached by two ways
            continue
        may_sum = is_function and not _is_compiled(node)
        is_part = may_sum or node is start or _Role.PART in roles.values()
        node.metadata[_ROLE] = own = _Role.PART if is_part else _Role.MEAN
        if is_function and is_part:
            walk.add_function(node)
        for edge, (source, output) in enumerate(sources):
            if isinstance(source, BackwardCFunction) and roles[edge] is _Role.PART:
                source.metadata[_REACHED, output] = True
        if edges := {edge: role for edge, role in roles.items() if role is not own}:
            node.register_hook(partial(_converted, walk, own, edges, is_behind and is_part))
            params += [getattr(sources[edge][0], "variable", None) for edge in edges]
        if hasattr(node, "run_function"):  # a reentrant checkpoint, which has no graph yet
            node.run_function = partial(_recomputed, node.run_function, group, label)
    for number, param in enumerate(params):
        if isinstance(param, nn.Parameter) and not placement_of(param):
            agreement.note_parameter(group, label, number, param)
    return alias


def _is_compiled(node: object) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def _recomputed(function: Any, group: Group, label: str, *args: Any) -> tuple[Any, ...]:
    outputs = function(*args)
    return tuple(
        summing_parts(output, group, label) if type(output) is SplitActivation else output
        for output in ([outputs] if isinstance(outputs, Tensor) else outputs)
    )


def _role(node: Any, output: int) -> _Role | None:
    """None if the walk has yet to find out."""
    leaf, marks = getattr(node, "variable", None), node.metadata
    if leaf is not None and isinstance(leaf, nn.Parameter):  # the second test alone is slow
        return _Role.PART if placement_of(leaf) else _Role.WHOLE
    if _SHARED in marks or (_SHARED, output) in marks or primitives.joins_parts(node):
        return _Role.WHOLE
    return _Role.PART if leaf is not None or primitives.takes_parts(node) else marks.get(_ROLE)


def _converted(
    walk: _Walk, own: _Role, edges: dict[int, _Role | None], is_behind: bool, grads: Any, _: Any
) -> tuple[Tensor | None, ...]:
    """The gradients that leave a node, each as its edge's other end expects it."""
    group, results = walk.group, list(grads)
    may_be_whole = is_behind and not walk.has_only_parts
    for edge, wanted in edges.items():
        if (grad := grads[edge]) is None or (may_be_whole and _is_alike(group, grad.detach())):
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
        results[edge] = total if own is _Role.PART else total / group.size
    return tuple(results)


def _is_alike(group: Group, grad: Tensor) -> bool:
    """Whether the members' gradients are equal but for rounding. Cost: up to three allreduces."""

    def greatest(*values: int) -> Any:
        own = torch.tensor(values, device="cpu")
        return collective(_collectives.allreduce, group, own, op=ops.Max).tolist()

    most, negated_least = greatest(grad.numel(), -grad.numel())
    if most != -negated_least:  # each member has taken its own slice
        return False
    mean = collective(_collectives.allreduce, group, grad.flatten())
    (differs,) = greatest(int(torch.dist(grad.flatten(), mean) > _TOLERANCE * grad.norm()))
    return not differs
