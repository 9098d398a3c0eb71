"""Runs the core's TensorFlow ops, through TensorFlow's private interfaces.

The core finds TensorFlow's C API in the running process, so nothing links to TensorFlow. A graph's
kernels are asynchronous, and hold none of TensorFlow's threads while they wait.
"""

import re
import signal
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import auto_control_deps, op_def_library, op_def_registry

from hvd import _core, _runtime
from hvd._common import explain
from hvd._process_set import ProcessSet

native = _core.tensorflow

_COLLECTIVES = ("Allreduce", "Reducescatter", "Allgather", "Broadcast", "Alltoall")
_joins_traced = 0


def collective(
    kind: str,
    tensors: Sequence[Any],
    name: str | None,
    process_set: ProcessSet | int,
    *,
    splits: Any = None,
    **attributes: Any,
) -> list[Any]:
    """The results of the op `Horovod<kind>` on a list of tensors; then any received splits.

    Eager calls block, and are paired by their order. The nodes of a graph are paired by name.
    """
    if _runtime.recovery.awaits_meeting() and tf.compat.v1.executing_eagerly_outside_functions():
        _runtime.recovery.before_collective()
    tensors = [tf.convert_to_tensor(tensor) for tensor in tensors]
    attributes["process_set_id"] = _id_of(kind.lower(), process_set)
    extra = {} if splits is None else {"splits": splits}
    if tf.executing_eagerly():
        types = [tensor.dtype.as_datatype_enum for tensor in tensors]
        inputs = [*tensors, *extra.values()]
        return _execute(kind, inputs, len(inputs), T=types, eager=True, **attributes)
    if not name:
        ends = [tensors[0].name] if len(tensors) == 1 else [tensors[0].name, tensors[-1].name]
        name = re.sub(r"\W", "_", "_".join([f"Horovod{kind}", *ends]), flags=re.ASCII)
    # Only a tf.function orders the iterations of its loops. A frame's id depends on its scope.
    is_v1 = not tf.compat.v1.executing_eagerly_outside_functions()
    attributes["by_frame"] = is_v1 and not attributes.get("ignore_name_scope")
    joins = getattr(tf.compat.v1.get_default_graph(), "_hvd_joins", [])
    with tf.control_dependencies(joins):
        return _add_node(kind, name, tensors=tensors, **extra, **attributes)


def join() -> Any:
    """A function's join follows all earlier collectives, and precedes its own later ones."""
    global _joins_traced
    if tf.executing_eagerly():
        return _execute("Join", [], 1, eager=True)[0]
    graph = tf.compat.v1.get_default_graph()
    if not graph.building_function:
        return _add_node("Join", "HorovodJoin")[0]
    _joins_traced += 1
    # joins.py does more, but only for functions whose ops TensorFlow orders.
    earlier = [op for op in graph.get_operations() if op._is_stateful]
    with tf.control_dependencies(earlier):
        graph._hvd_joins = _add_node("Join", "HorovodJoin")
    return graph._hvd_joins[0]


def has_traced_a_join() -> bool:
    return _joins_traced > 0


def query(question: str, name: str | None = None, process_set_id: int = 0) -> Any:
    """One of this rank's numbers, as it is when the op runs."""
    attributes = {"question": question, "process_set_id": process_set_id}
    if tf.executing_eagerly():
        return _execute("Query", [], 1, **attributes)[0]
    return _add_node("Query", name or f"Horovod_{question}", **attributes)[0]


def together(tensors: Sequence[Any]) -> list[Any]:
    """`tensors`, which in a graph become ready at one moment and on a thread of TensorFlow's."""
    if tf.executing_eagerly() or len(tensors) < 2:
        return list(tensors)
    tensors = [tf.convert_to_tensor(tensor) for tensor in tensors]
    # An unnamed collective is named after its input, so this must not count nodes of its own kind.
    name = tensors[0].op.name.rpartition("/")[2]
    results = list(tf.identity_n(tensors, name=f"{name}_together"))
    results[0].op._set_attr("_grappler_do_not_remove", tf.compat.v1.AttrValue(b=True))
    return results


def outside_name_scopes() -> AbstractContextManager[Any]:
    """Nodes made here are numbered in the order of their making, and so paired by it.

    Scopes would bring in the names of layers, which shift if one rank has built a spare one.
    """
    if tf.executing_eagerly():
        return nullcontext()
    scope: AbstractContextManager[Any] = tf.compat.v1.get_default_graph().name_scope(None)
    return scope


def on_device(device: str) -> AbstractContextManager[Any]:
    """`tf.device`, where "" changes nothing."""
    scope: AbstractContextManager[Any] = tf.device(device) if device else nullcontext()
    return scope


def _id_of(operation: str, process_set: ProcessSet | int) -> int:
    number = getattr(process_set, "process_set_id", process_set)
    if isinstance(number, int):
        return number
    problem = (
        f"process_set is {process_set!r}. Pass a ProcessSet that init or add_process_set knows."
    )
    raise ValueError(explain(operation, problem))


def _execute(kind: str, inputs: list[Any], outputs: int, **attributes: Any) -> list[Any]:
    flat = tuple(part for pair in attributes.items() for part in pair)
    results: list[Any] = execute.execute(
        f"Horovod{kind}".encode(), outputs, inputs, flat, context.context()
    )
    if execute.must_record_gradient():
        execute.record_gradient(f"Horovod{kind}", inputs, flat, results)
    return results


def _add_node(kind: str, name: str, **arguments: Any) -> list[Any]:
    if tf.__internal__.get_enclosing_xla_context() is not None:
        problem = (
            "XLA cannot compile a collective. Pass jit_compile=False to tf.function or to "
            "model.compile, or compile only an inner function that has no collective."
        )
        raise tf.errors.InvalidArgumentError(None, None, explain(kind.lower(), problem))
    name = re.sub(r"[^\w./-]|/$", "_", name, flags=re.ASCII)
    definition = op_def_registry.get(f"Horovod{kind}")
    arguments = {a.name: None for a in definition.attr if a.HasField("default_value")} | arguments
    with tf.device("/CPU:0"):
        node = op_def_library._apply_op_helper(
            f"Horovod{kind}", name=name if name[0].isalnum() else f"Horovod{name}", **arguments
        )[2]
    if execute.must_record_gradient():
        attributes = [key for key in node.node_def.attr if not key.startswith("_")]
        flat = tuple(part for key in attributes for part in (key, node.get_attr(key)))
        execute.record_gradient(node.type, node.inputs, flat, node.outputs)
    return list(node.outputs)


def _publish_world() -> None:
    world = _runtime.current_world()
    if world is None:
        native.withdraw_world()
        return
    # With a handler of the program's own, Ctrl-C need not mean that the step should fail.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        native.watch_interrupts()
    is_open = not _runtime.recovery.is_newcomer()
    sets = {s.id: (len(s.ranks), s.engine if is_open else None) for s in world.sets.values()}
    native.publish_world(world.rank, world.local_rank, _runtime.local_size(), sets)


def _load() -> None:
    try:
        native.register_kernels(str(Path(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2")))
    except RuntimeError as error:
        raise ImportError(
            f"hvd cannot use TensorFlow {tf.__version__}: {error}. Install 2.15 or later."
        ) from None
    # A tf.function runs stateful ops in program order, which would deadlock ranks whose orders
    # differ. The ops of this list all run, but each as soon as its inputs are ready.
    unordered = {f"Horovod{kind}" for kind in (*_COLLECTIVES, "Query")}
    if hasattr(auto_control_deps, "MUST_RUN_ORDER_INSENSITIVE_STATEFUL_OPS"):
        auto_control_deps.MUST_RUN_ORDER_INSENSITIVE_STATEFUL_OPS |= unordered
    # AutoGraph would spend seconds on rewriting this package, which has no branch on a tensor.
    autograph_config.CONVERSION_RULES += (autograph_config.DoNotConvert("hvd"),)
    _runtime.watch(_publish_world)


_load()
