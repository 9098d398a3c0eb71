"""Tensors that require a gradient and are no parameters, such as a model's input.

One may be whole, or each member's own. A walk takes it for the member's own, until it meets
something whole: then the parameters there depend on the answer, and the members compare it.
"""

from typing import Any

import torch

from hvd import _collectives
from hvd._common import ops
from hvd.parallel._base.checks import CHANNEL
from hvd.parallel._base.roles import ROLE, SHARED, WHOLE_VALUED, Role, Walk
from hvd.torch._checksum import joint_checksum


def find_whole(walk: Walk, node: Any, roles: dict[int, Any]) -> bool:
    """Mark the leaves that meet something whole at `node`, if all members have the same ones.

    Returns whether it did, in which case the nodes between have to be walked again.
    Cost, if there are any: a pass over them, and one small allreduce.
    """
    others = set(roles.values()) - {Role.INPUT}
    stack = [node.next_functions[edge][0] for edge in roles if roles[edge] is Role.INPUT]
    if not (stack and others and others.issubset(WHOLE_VALUED)):
        return False
    nodes: dict[Any, None] = {}
    while stack:
        if (each := stack.pop()) is not None and each not in nodes:
            nodes[each] = None
            stack += [source for source, _ in each.next_functions]
    leaves = [each for each in nodes if hasattr(each, "variable")]
    checksum = joint_checksum(leaf.variable.detach() for leaf in leaves)
    # It takes the place of the layer's own allreduce, if a member is refusing its input.
    own, members = torch.tensor([checksum, -checksum], device="cpu"), walk.group.process_set
    [most] = _collectives.grouped_allreduce([own], name=CHANNEL, op=ops.Max, process_set=members)
    if most.sum() != 0:
        return False
    for each in nodes:
        each.metadata.pop(ROLE, None)
    for leaf in leaves:
        leaf.metadata[SHARED] = True
    return True
