"""What may have been reduced already, so that an optimizer reduces neither twice nor never.

The notes die with the tensors and variables that they describe. A rank may trace a function again
alone, so what happened outside a graph never changes which collectives it has.
"""

import enum
import functools
import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager import execute

from hvd._gradients import identity
from hvd._process_set import ProcessSet, global_process_set

# How many ops may lie between a reduction and a gradient that is known to follow from it. Clipping
# by the global norm takes 12. Beyond it, the ranks compare their gradients.
_DEPTH = 32


class Origin(enum.Enum):
    """What is known of a gradient."""

    SETTLED = enum.auto()  # reduced, or meant to stay local
    COVERED = enum.auto()  # hvd has reduced a gradient of its variable here, maybe this one
    BY_HAND = enum.auto()  # the program has combined tensors here, maybe this one
    ELSEWHERE = enum.auto()  # either, but outside the graph that is being built
    RAW = enum.auto()


class _Cover(NamedTuple):
    process_set: ProcessSet
    is_local: bool
    function: "weakref.ref[Any]"


class _Reduced(NamedTuple):
    process_set: ProcessSet
    is_local: bool
    tensor: "weakref.ref[Any]"  # whose end removes this


# By id, since tensors have no hash, and TensorFlow 2.15 never frees an eager one's attributes.
_reduced: dict[int, _Reduced] = {}
# For each function, when the program last combined tensors: by process set, and whether 0-d.
_by_hand: "weakref.WeakKeyDictionary[Any, dict[tuple[Any, bool], int]]" = (
    weakref.WeakKeyDictionary()
)
now = itertools.count().__next__


def note_reduced(tensor: Any, process_set: ProcessSet, *, is_local: bool = False) -> Any:
    """Return `tensor`, known from now on to need no reduction."""
    is_sparse = isinstance(tensor, tf.IndexedSlices)
    for part in (tensor, tensor.values, tensor.indices) if is_sparse else (tensor,):
        if tf.is_tensor(part):
            watch = weakref.ref(part, functools.partial(_reduced.pop, id(part)))
            _reduced[id(part)] = _Reduced(process_set, is_local, watch)
    return tensor


def is_reduced(gradient: Any, process_set: ProcessSet) -> bool:
    return _reduced_over(gradient) is process_set


def _reduced_over(gradient: Any) -> ProcessSet | None:
    note = _reduced.get(id(gradient))
    return None if note is None else note.process_set


def note_by_hand(results: Iterable[Any], process_set: ProcessSet) -> None:
    """The program has got these from an allreduce or an allgather."""
    if execute.must_record_gradient():  # a forward pass
        return
    times = _by_hand.setdefault(_current_function(), {})
    for result in results:
        is_scalar = isinstance(result, tf.Tensor) and result.shape.rank == 0
        times[getattr(process_set, "process_set_id", None), is_scalar] = now()


def cover(variable: Any, process_set: ProcessSet, *, is_local: bool) -> None:
    """A tape or an optimizer has reduced a gradient of `variable`, or left it local."""
    identity(variable)._hvd_cover = _Cover(process_set, is_local, weakref.ref(_current_function()))


def was_left_local(variable: Any) -> bool:
    """By the latest `cover`."""
    return hasattr(identity(variable), "_hvd_cover") and identity(variable)._hvd_cover.is_local


def has_had_a_gradient(variable: Any) -> bool:
    """Whether any tape has been asked for one."""
    return hasattr(variable, "_hvd_is_source")


def origins(
    gradients: Sequence[Any],
    variables: Sequence[Any],
    local: Sequence[bool],
    process_set: ProcessSet,
    since: int,
    *,
    any_set: bool,
) -> list[Origin]:
    """The origins of gradients that an optimizer, made at the time `since`, is about to apply.

    `local` says which variables it knows as local. With `any_set`, a reduction over some ranks
    stands for one over all.
    """
    here, known = _current_function(), dict[Any, bool | None]()
    any_set = any_set and process_set is global_process_set
    otherwise = _uncovered_origin(variables, process_set, since)

    def origin(gradient: Any, variable: Any, is_local: bool) -> Origin:
        reduced_over = _reduced_over(gradient)
        if reduced_over is process_set or (any_set and reduced_over is not None):
            return Origin.SETTLED
        note: _Cover | None = getattr(identity(variable), "_hvd_cover", None)
        if note is None or not (any_set or note.process_set is process_set):
            found = otherwise
        else:
            is_here = here is tf or note.function() is here
            found = Origin.COVERED if is_here else Origin.ELSEWHERE
            # One that the optimizer too knows as local is scaled if the others prove to be raw.
            if note.process_set is not process_set or (
                note.is_local and not (is_local and is_here)
            ):
                return Origin.SETTLED
        if here is tf or found not in (Origin.COVERED, Origin.BY_HAND):
            return found
        # The raw gradient of a scalar could itself be made of nothing but scalars.
        can_tell = len(variable.shape or ()) > 0
        values = getattr(gradient, "values", gradient)
        return Origin.SETTLED if can_tell and _follows(values, process_set, known) else found

    return [origin(*facts) for facts in zip(gradients, variables, local, strict=True)]


def _uncovered_origin(variables: Sequence[Any], process_set: ProcessSet, since: int) -> Origin:
    # Many steps average their loss for the log, which says nothing of their gradients.
    kinds = {False, all(variable.shape == () for variable in variables)}
    functions = [
        function
        for function, times in _by_hand.items()
        if any(times.get((process_set.process_set_id, kind), -1) > since for kind in kinds)
    ]
    if not functions:
        return Origin.RAW
    is_here = tf.executing_eagerly() or _current_function() in functions
    return Origin.BY_HAND if is_here else Origin.ELSEWHERE


def _follows(
    tensor: Any, process_set: ProcessSet, known: dict[Any, bool | None], depth: int = _DEPTH
) -> bool | None:
    """Whether a graph computes `tensor` from reduced tensors and settings; None for a setting.

    A setting, such as a threshold or a loss scale, is a scalar or an integer constant. `known`
    keeps the cost linear in the number of ops.
    """
    if is_reduced(tensor, process_set):
        return not _reduced[id(tensor)].is_local
    if depth == 0 or not tf.is_symbolic_tensor(tensor):
        return False
    op = tensor.op
    if op.type in ("Const", "ReadVariableOp"):
        is_setting = tensor.shape.rank == 0 or (op.type == "Const" and tensor.dtype.is_integer)
        return None if is_setting else False
    if op not in known:
        known[op] = False  # also for a loop that comes back to it
        if op.inputs and not op._is_stateful:
            sources = {_follows(each, process_set, known, depth - 1) for each in op.inputs}
            known[op] = None if sources == {None} else False not in sources
    return known[op]


def _current_function() -> Any:
    """The graph that is being built, its loops and branches included; `tf` stands for none."""
    if tf.executing_eagerly():
        return tf
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph


def _noting_sources(gradient: Any) -> Any:
    """Tells a tape's zeros, which need reducing, from those by which a program makes slots."""

    @functools.wraps(gradient)
    def noting(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        for source in tf.nest.flatten(sources):
            if isinstance(source, tf.Variable):
                source._hvd_is_source = True
        return gradient(tape, target, sources, *args, **kwargs)

    return noting


tf.GradientTape.gradient = _noting_sources(tf.GradientTape.gradient)
