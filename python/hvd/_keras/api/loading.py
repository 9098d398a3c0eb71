"""Loading a saved model to train it further."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from hvd._compression import Compression
from hvd._gradients import ReductionPlan
from hvd._keras import (
    backend_of,
    build,
    by_name,
    default_keras,
    distribute_in_place,
    innermost,
    is_keras_3,
    misfit,
    optimizers_of,
    patches,
    positions_in,
    records,
    wrapper_in,
)
from hvd._keras.api import keras_3_loading

_SLOTS = "optimizer/_variables/"  # in a SavedModel

# On import, because a program may load with Keras, and only then wrap.
patches.install(default_keras())


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: Any = Compression.none,
    legacy_opts: bool = False,
) -> Any:
    """Load a saved model, with its optimizers wrapped as they were and their state restored.

    - `custom_optimizers` lists your own optimizer classes. `custom_objects` is as in Keras.
    - `compression` replaces the saved one. A compressor of your own is not saved, so pass it again.
    - `legacy_opts` is for a `.keras` file that Horovod saved with one of `keras.optimizers.legacy`.
      Keras writes no state of those to a `.keras` file, so they start afresh.

    Unlike Keras, it restores the optimizer's state from a Keras 2 SavedModel folder. Under Keras 3
    it restores the optimizers that Keras 2 saved, a legacy one's `decay` included. In both cases
    it raises `ValueError` if the state does not fit the model's trainable weights.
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
        _restore_from_saved_model(model, filepath)
    for part in model._flatten_layers():  # the model first, then any compiled ones inside it
        for optimizer in optimizers_of(part):
            if wrapper_in(optimizer) is None:
                _wrap_as_saved(optimizer, part, compression)
    if keras.backend.backend() == "tensorflow" and getattr(model, "jit_compile", False):
        model.jit_compile = False  # the file holds what "auto" chose for a lone process
    return model


def _restore_from_saved_model(model: Any, folder: Any) -> None:
    """Keras 2 writes the optimizer's variables there, but loads only its configuration."""
    import tensorflow as tf

    prefix = os.path.join(str(folder), "variables", "variables")
    optimizer = getattr(model, "optimizer", None)
    if optimizer is None or not tf.io.gfile.exists(f"{prefix}.index"):
        return
    reader = tf.train.load_checkpoint(prefix)
    shapes = reader.get_variable_to_shape_map()
    counters = [key for key in shapes if key.startswith(("optimizer/iter/", "optimizer/_iter"))]
    if not any(map(reader.get_tensor, counters)):  # unbuilt, it can still take any weights
        return
    inner = innermost(optimizer)
    build(inner, model.trainable_variables)
    if positions_in(inner):  # its slots go by position, and a legacy one's by weight
        saved = {key.split("/")[2]: shapes[key] for key in shapes if key.startswith(_SLOTS)}
        if saved != {str(i): v.shape.as_list() for i, v in enumerate(inner._variables) if i}:
            raise misfit(inner, len(saved))
    model.load_weights(prefix).expect_partial()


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
