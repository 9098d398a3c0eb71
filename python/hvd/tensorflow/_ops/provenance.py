"""What has been reduced already, so that an optimizer reduces a gradient neither twice nor never.

The notes are attributes of the tensors and variables that they describe, and so die with them.
"""

import enum
import weakref
from typing import Any, NamedTuple

import tensorflow as tf

from hvd._gradients import identity
from hvd._process_set import ProcessSet


class Origin(enum.Enum):
    """What is known of a gradient."""

    RAW = enum.auto()
    SETTLED = enum.auto()  # reduced, or meant to stay local
    # Its variable's gradient was reduced in another function. Python sees a function only while it
    # is traced, so cannot tell if that is where this gradient comes from.
    DOUBTFUL = enum.auto()


class _Cover(NamedTuple):
    process_set: ProcessSet
    is_local: bool
    function: "weakref.ref[Any] | None"


def note_reduced(tensor: Any, process_set: ProcessSet) -> Any:
    """Return `tensor`, known from now on as the result of a reduction."""
    tensor._hvd_reduced_over = process_set
    return tensor


def is_reduced(gradient: Any, process_set: ProcessSet) -> bool:
    return getattr(gradient, "_hvd_reduced_over", None) is process_set


def cover(variable: Any, process_set: ProcessSet, *, is_local: bool) -> None:
    """Vouch for the next gradient that is applied to `variable`, however it is changed first."""
    identity(variable)._hvd_cover = _Cover(process_set, is_local, weakref.ref(_current_function()))


def take_origin(gradient: Any, variable: Any, process_set: ProcessSet) -> Origin:
    """The origin of a gradient that is being applied. This uses up its variable's cover."""
    holder = identity(variable)
    note: _Cover | None = getattr(holder, "_hvd_cover", None)
    origin = Origin.RAW
    if note is not None and note.process_set is process_set:
        is_from_here = note.function is not None and note.function() is _current_function()
        # The other function may run again, unseen, before each later step.
        holder._hvd_cover = None if is_from_here else note._replace(function=None)
        origin = Origin.SETTLED if is_from_here or note.is_local else Origin.DOUBTFUL
    return Origin.SETTLED if is_reduced(gradient, process_set) else origin


def _current_function() -> Any:
    """The graph that is being built, its loops and branches included; `tf` stands for none."""
    if tf.executing_eagerly():
        return tf
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph
