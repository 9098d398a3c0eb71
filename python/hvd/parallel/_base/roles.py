"""What a walk of partials.py notes on the nodes of autograd's graph."""

import enum
from typing import Any

from torch import nn
from torch.autograd.function import BackwardCFunction

from hvd.parallel._base import primitives
from hvd.parallel._base.randomness import SplitActivation
from hvd.torch._sharding import Group, placement_of

# In a node's metadata. Hooks hold that, since one that held its node would never be freed.
Marks = dict[object, Any]
ROLE = "hvd.role"
SHARED = "hvd.shared"  # with an output's number, if it is known of that one alone
SENT = "hvd.sent"  # by an output's number, the sum of what walked nodes have sent it
STRAY = "hvd.stray"  # the numbers of the outputs whose gradients may have a whole term
SPLIT = "hvd.split"  # the edges of a checkpoint's split inputs, which no stray reaches
INSIDE = "hvd.inside"  # how to walk a graph that a function's backward builds
BEFORE = "hvd.before"  # the counts of messages and of sums, as a function's backward began


class Role(enum.Enum):
    """What a node expects of its gradient."""

    WHOLE = enum.auto()  # that it is whole
    MEAN = enum.auto()  # that the mean of the members' is
    PART = enum.auto()  # only that it is this member's own
    INPUT = enum.auto()  # a part too, but it comes of leaves alone: see leaves.py
    OPAQUE = enum.auto()  # a part too, but it comes of a function and its value may be whole


WHOLE_VALUED = Role.WHOLE, Role.MEAN


class Walk:
    """The way back from one split activation."""

    def __init__(self, group: Group, label: str) -> None:
        self.group, self.label = group, label
        self.has_exchanged = False  # whether a function on it may have summed by itself


def role_of(node: Any, output: int) -> Role | None:
    """None if the walk has yet to find out."""
    leaf, marks = getattr(node, "variable", None), node.metadata
    if leaf is not None and isinstance(leaf, nn.Parameter):  # the second test alone is slow
        return Role.PART if placement_of(leaf) else Role.WHOLE
    if SHARED in marks or (SHARED, output) in marks or primitives.joins_parts(node):
        return Role.WHOLE
    if leaf is not None:
        return Role.PART if type(leaf) is SplitActivation else Role.INPUT
    return Role.PART if primitives.takes_parts(node) else marks.get(ROLE)


def own_role(node: Any, sources: set[Role | None]) -> Role:
    if may_sum(node):
        return Role.OPAQUE
    if sources == {Role.INPUT}:
        return Role.INPUT
    if sources.isdisjoint((Role.PART, Role.INPUT)):
        return Role.OPAQUE if Role.OPAQUE in sources else Role.MEAN
    # Some of a compiled graph's results may come of its whole inputs alone.
    return Role.OPAQUE if len(sources) > 1 and is_compiled(node) else Role.PART


def is_compiled(node: object) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def may_sum(node: object) -> bool:
    """Whether it is a function of the user's, which may hold parallel layers or collectives."""
    return isinstance(node, BackwardCFunction) and not is_compiled(node)


def is_checkpoint(node: Any) -> bool:
    """Whether it is a reentrant one, which has no graph yet. Most copy torch's name for this."""
    return hasattr(node, "run_function")
