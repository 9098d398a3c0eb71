"""Orders a function's joins among its other work, however deep in calls, loops or branches.

TensorFlow orders two such ops only if they share a variable. A join that overtook a collective
would wait for the ranks that wait for that collective. Importing this registers the rule.
"""

from typing import Any

from tensorflow.python.framework import auto_control_deps

from hvd.tensorflow._ops import kernels


@auto_control_deps.register_acd_resource_resolver
def _fence(op: Any, reads: Any, writes: Any) -> bool:
    """TensorFlow shows this each op of a function that it has traced. It names no resource."""
    if kernels.has_traced_a_join() and op._is_stateful and _joins(op.node_def, op.graph, set()):
        # A loop, a branch or a call is stateful if it holds a collective.
        stateful = [each for each in op.graph.get_operations() if each._is_stateful]
        position = stateful.index(op)
        op._add_control_inputs(stateful[:position])
        for later in stateful[position + 1 :]:
            later._add_control_input(op)
    return False


def _joins(node: Any, graph: Any, seen: set[str]) -> bool:
    """Whether `node` is a join, or runs a function that has one and is not yet `seen`."""
    if node.op == "HorovodJoin":
        return True
    for attribute in node.attr.values():
        for name in (function.name for function in (attribute.func, *attribute.list.func)):
            if name not in seen and graph._is_function(name):
                seen.add(name)
                nodes = graph._get_function(name).cached_definition.node_def
                if any(_joins(inner, graph, seen) for inner in nodes):
                    return True
    return False
