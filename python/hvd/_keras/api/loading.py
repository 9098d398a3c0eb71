"""Loading a saved model to train it further."""

from collections.abc import Iterable, Mapping
from typing import Any

from hvd._compression import Compression
from hvd._gradients import ReductionPlan
from hvd._keras import (
    backend_of,
    by_name,
    default_keras,
    distribute_in_place,
    is_distributed,
    is_keras_3,
    optimizers_of,
    patches,
    records,
)
from hvd._keras.api import keras_3_loading

# Now, because a program may load with Keras, and only then wrap.
patches.install(default_keras())


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: Any = Compression.none,
    legacy_opts: bool = False,
) -> Any:
    """Load a saved model, with its optimizers wrapped as they were and their state restored.

    `compression` is for a compressor of the program's own, and replaces the saved one.
    `legacy_opts` is for a `.keras` file that Horovod saved with one of `keras.optimizers.legacy`.
    """
    keras = default_keras()
    custom = by_name([*backend_of(keras).LAYERS, *(custom_optimizers or ())])
    custom |= custom_objects or {}
    # Horovod saves the built-in optimizers as classes of its own, under the same names.
    module = keras.optimizers.legacy if legacy_opts and not is_keras_3(keras) else keras.optimizers
    built_in = by_name(c for c in vars(module).values() if hasattr(c, "apply_gradients"))
    if is_keras_3(keras):
        model = keras_3_loading.load(keras, filepath, built_in | custom)
    else:  # which tells from an .h5 file's own fields whether the optimizer is a legacy one
        known = built_in | custom if str(filepath).endswith(".keras") else custom
        model = keras.models.load_model(filepath, custom_objects=known)
    for part in model._flatten_layers():  # the model first, then any compiled ones inside it
        for optimizer in optimizers_of(part):
            if not is_distributed(optimizer):
                _wrap_as_saved(optimizer, part, compression)
    if keras.backend.backend() == "tensorflow" and getattr(model, "jit_compile", False):
        model.jit_compile = False  # the file holds what "auto" chose for a lone process
    return model


def _wrap_as_saved(optimizer: Any, model: Any, compression: Any) -> None:
    record = records.take(optimizer)
    arguments = records.arguments_in(record, model) if record else {}
    if compression is not Compression.none:
        arguments["compression"] = compression
    wrapped = records.wrapped_part(optimizer, record) if record else optimizer
    distribute_in_place(wrapped, ReductionPlan("DistributedOptimizer", **arguments))
    for position in record["local_variables"] if record else ():
        wrapped.register_local_var(model.weights[position])
    records.resume(optimizer, record)
