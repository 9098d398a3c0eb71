"""What layers compute with besides their variables.

That is a lookup's vocabulary, a Normalization's statistics, a Discretization's boundaries, and the
buffers of a torch module.
"""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hvd._keras import values
from hvd._keras.state import ids_of
from hvd._keras.versions import is_keras_3, keras_of

Extras = dict[str, Any]  # one layer's, as NumPy arrays


def lookup_of(weight: Any) -> Any:
    """Keras 2 lists a stand-in for each adapted lookup layer among the weights. None for others."""
    return None if hasattr(weight, "assign") else getattr(weight, "_layer", None)


def variables_among(weights: Iterable[Any]) -> list[Any]:
    return [weight for weight in weights if lookup_of(weight) is None]


def layers_of(model: Any) -> list[Any]:
    """Those that have extras. In a v1 graph they are tensors, which nothing can replace."""
    keras = keras_of(model)
    if values.in_v1_graph(keras):
        return []
    kinds = keras.layers.Normalization, keras.layers.Discretization
    return [
        layer
        for layer in model._flatten_layers()
        if isinstance(layer, kinds) or _is_lookup(layer) or _buffers(layer)
    ]


def read(layer: Any) -> Extras:
    keras = keras_of(layer)
    if _is_lookup(layer):
        found = {"tokens": _tokens(layer), "idf": getattr(layer, "idf_weights_const", None)}
    elif isinstance(layer, keras.layers.Discretization):
        found = {"boundaries": layer.bin_boundaries}
    elif isinstance(layer, keras.layers.Normalization):
        found = {name: getattr(layer, name, None) for name in ("mean", "variance")}
    else:
        found = _buffers(layer)
    return {name: _as_array(keras, value) for name, value in found.items() if value is not None}


def write(
    model: Any, layers: Sequence[Any], extras: Sequence[Extras], kept: Sequence[Any] = ()
) -> None:
    """Give the `layers` of `model` their `extras`, unless they may belong with weights in `kept`.

    That is so of a layer without weights too, since nobody can name it as local.
    """
    own = ids_of(kept)
    changed = False
    for layer, new in zip(layers, extras, strict=True):
        weights = ids_of(layer.weights)
        if not (own and (own & weights or not weights)) and _differ(read(layer), new):
            _write(layer, new)
            changed = changed or not _buffers(layer)
    if changed:
        _trace_again(model)


def _write(layer: Any, extras: Extras) -> None:
    keras = keras_of(layer)
    if _is_lookup(layer):
        _set_vocabulary(layer, extras)
    elif isinstance(layer, keras.layers.Discretization):
        layer.bin_boundaries = extras["boundaries"].tolist()
    elif isinstance(layer, keras.layers.Normalization):
        convert = keras.ops.convert_to_tensor if is_keras_3(keras) else keras.backend.constant
        for name, value in extras.items():
            setattr(layer, name, convert(value, layer.compute_dtype))
    else:
        for name, buffer in _buffers(layer).items():
            buffer.copy_(keras.ops.convert_to_tensor(extras[name]))


def _is_lookup(layer: Any) -> bool:
    return hasattr(layer, "_lookup_table_from_tokens")


def _tokens(lookup: Any) -> Any:
    """Not `get_vocabulary`, which decodes them one by one, and would do so at every commit."""
    if lookup.lookup_table.size() == 0:
        return None
    keys, items = (tensor.numpy() for tensor in lookup.lookup_table.export())
    return items[np.argsort(keys)] if lookup.invert else keys[np.argsort(items)]


def _set_vocabulary(lookup: Any, extras: Extras) -> None:
    tf = sys.modules["tensorflow"]  # on every backend, the table is TensorFlow's
    if "tokens" in extras:
        tokens = tf.constant(extras["tokens"], lookup.vocabulary_dtype)
        lookup.lookup_table = lookup._lookup_table_from_tokens(tokens)
        lookup._record_vocabulary_size()
    if "idf" in extras:
        lookup.idf_weights_const = tf.constant(extras["idf"])


def _buffers(layer: Any) -> dict[str, Any]:
    is_wrapper = isinstance(layer, getattr(keras_of(layer).layers, "TorchModuleWrapper", ()))
    return dict(layer.module.named_buffers()) if is_wrapper else {}


def _as_array(keras: Any, value: Any) -> Any:
    return np.array(keras.ops.convert_to_numpy(value) if hasattr(value, "detach") else value)


def _differ(own: Extras, new: Extras) -> bool:
    return any(name not in own or not np.array_equal(own[name], new[name]) for name in new)


def _trace_again(model: Any) -> None:
    """A traced step keeps the tables and constants that it has seen."""
    for kind in ("train", "test", "predict"):
        if getattr(model, f"{kind}_function", None) is not None:
            getattr(model, f"make_{kind}_function")(force=True)
