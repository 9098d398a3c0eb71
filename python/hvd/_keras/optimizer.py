"""Making a Keras optimizer distributed, in such a way that a saved model does not show it."""

import sys
from collections.abc import Iterable
from typing import Any

from hvd import _collectives, _runtime
from hvd._common import ops
from hvd._compression import Compression
from hvd._gradients import ReductionPlan
from hvd._keras import patches, records
from hvd._keras.versions import (
    backend_of,
    innermost,
    is_keras_3,
    is_optimizer,
    keras_of,
)
from hvd._keras.wrappers import (
    Distributed,
    ReducesWhenApplying,
    ReducesWhenComputing,
    is_wrappers_own,
    pending_passes,
)
from hvd._process_set import ProcessSet, global_process_set


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = ops.Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """`hvd.keras.DistributedOptimizer`, with `horovod.tensorflow.keras`'s order of arguments."""
    return distribute(optimizer, ReductionPlan.of("DistributedOptimizer", locals()))


def distribute(optimizer: Any, plan: ReductionPlan) -> Any:
    """A new, distributed optimizer with the configuration and any state of `optimizer`."""
    if not is_optimizer(optimizer):
        raise plan.bad_argument(f"got a {type(optimizer).__qualname__}. Pass a Keras optimizer.")
    if plan.op not in (ops.Average, ops.Sum):
        raise plan.bad_argument(
            f"op is {ops.NAMES[plan.op]}. A Keras optimizer takes Average or Sum."
        )
    keras, inner = keras_of(optimizer), innermost(optimizer)
    # The configuration names these classes, which the user need not have registered.
    rate = getattr(inner, "_hyper", {}).get("learning_rate", getattr(inner, "_learning_rate", None))
    named = [type(rate), _base_of(inner)]
    with keras.utils.custom_object_scope(by_name(c for c in named if not _is_built_in(c))):
        wrapped = _subclass(optimizer, plan).from_config(optimizer.get_config())
    for name, value in vars(inner).items():
        if name.startswith("_exclude_from_weight_decay"):  # no part of the configuration
            setattr(innermost(wrapped), name, value)
    if _has_stepped(inner):
        fresh, wrapped = vars(wrapped), _sharing_state(optimizer, type(wrapped))
        vars(wrapped)["_hvd_fresh_state"] = lambda: fresh
        records.resume(wrapped, records.take(optimizer))
        earlier = pending_passes(optimizer)
        if earlier and wrapped._hvd_passes:
            wrapped._hvd_passes.restore(earlier.save())
    _begin(wrapped)
    return wrapped


def distribute_in_place(optimizer: Any, plan: ReductionPlan) -> None:
    """This keeps the optimizer's state, be that restored already or only at the first step."""
    object.__setattr__(optimizer, "__class__", _subclass(optimizer, plan))
    _begin(optimizer)


def _begin(wrapped: Any) -> None:
    _ = wrapped._agg_helper  # made now, to see what the program reduces before the first step
    if _runtime.recovery.may_resize():
        _ = wrapped._hvd_passes  # for a newcomer's to start afresh with the survivors'
    _collectives.register_optimizer(wrapped)


def _sharing_state(optimizer: Any, cls: Any) -> Any:
    """A `cls` with the variables of `optimizer`, and with any restoration that awaits them."""
    inner = innermost(optimizer)
    twin = object.__new__(cls)
    plain = inner if inner is optimizer else _sharing_state(inner, _base_of(inner))
    for name, value in vars(optimizer).items():
        if not is_wrappers_own(name) and name != "_is_wrapped_by_loss_scale_optimizer":
            vars(twin)[name] = plain if value is inner else value
    return twin


def _subclass(optimizer: Any, plan: ReductionPlan) -> Any:
    """A distributed class that Keras saves under the name of the optimizer's own."""
    keras, base = keras_of(optimizer), _base_of(optimizer)
    members = {"_hvd_plan": plan, "_hvd_base": base}
    backend_of(keras)  # which may refuse
    patches.install(keras)
    if is_keras_3(keras):
        members["__module__"] = base.__module__
        cls = type(base.__name__, (ReducesWhenApplying, base), members)
        public_names = sys.modules["keras.src.api_export"].REGISTERED_OBJS_TO_NAMES
        if base in public_names:
            public_names[cls] = public_names[base]
    else:
        # Horovod's clients look for its module, so the public name comes from the base's record.
        members |= {name: value for name, value in vars(base).items() if "_api_names" in name}
        members["__module__"] = "horovod._keras" if _is_built_in(base) else base.__module__
        cls = type(base)(base.__name__, (ReducesWhenComputing, base), members)
    registered_name = keras.utils.get_registered_name(base)
    if registered_name != base.__name__:
        # Registering it in the usual way would make it the class that files are loaded as.
        registry = vars(sys.modules[keras.utils.get_registered_name.__module__])
        names = registry["GLOBAL_CUSTOM_NAMES" if is_keras_3(keras) else "_GLOBAL_CUSTOM_NAMES"]
        names[cls] = registered_name
    return cls


def _base_of(optimizer: Any) -> Any:
    return optimizer._hvd_base if isinstance(optimizer, Distributed) else type(optimizer)


def by_name(classes: Iterable[type]) -> dict[str, Any]:
    return {cls.__name__: cls for cls in classes}


def _is_built_in(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("builtins", "keras", "tensorflow", "tf_keras")


def _has_stepped(optimizer: Any) -> bool:
    try:
        return int(optimizer._iterations.numpy()) > 0
    except (AttributeError, NotImplementedError):  # not built yet, or in a graph
        return False
