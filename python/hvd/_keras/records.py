"""What a saved model holds of its wrappers, in places that Keras itself does not read.

A record has a wrapper's arguments, its local variables and its pending passes. A wrapper with the
default arguments needs none, so its file is that of the plain optimizer.
"""

import functools
import importlib
import itertools
import json
import weakref
from typing import Any

import numpy as np

from hvd import _runtime
from hvd._common import explain
from hvd._gradients import ReductionPlan
from hvd._keras.state import optimizers_of
from hvd._keras.versions import backend_of, innermost, is_keras_3, keras_of
from hvd._keras.wrappers import wrapper_in
from hvd._process_set import ProcessSet, global_process_set

Record = dict[str, Any]  # fit for JSON

_KEY = "horovod"
# `groups` and the devices change no result.
_ARGUMENTS = (
    "op",
    "sparse_as_dense",
    "gradient_predivide_factor",
    "backward_passes_per_step",
    "average_aggregated_gradients",
    "scale_local_gradients",
)
_COMPRESSORS = {"FP16Compressor": "fp16", "BF16Compressor": "bf16"}

# Those of the optimizers that have been loaded, and not yet wrapped.
_loaded: "weakref.WeakKeyDictionary[Any, Record]" = weakref.WeakKeyDictionary()


def install(keras: Any) -> None:
    """Have `keras` write and read records. It has no hook for either."""
    archives: Any = importlib.import_module(f"{keras.__name__}.src.saving.saving_lib")
    archives._save_state = _saving_to_store(archives._save_state)
    archives._load_state = _loading_from_store(archives._load_state)
    folder = "legacy.saving" if is_keras_3(keras) else "saving.legacy"
    legacy: Any = importlib.import_module(f"{keras.__name__}.src.{folder}.saving_utils")
    legacy.model_metadata = _saving_to_metadata(legacy.model_metadata)
    legacy.compile_args_from_training_config = _loading_from_metadata(
        legacy.compile_args_from_training_config
    )


def take(optimizer: Any) -> Record | None:
    """The record that `optimizer` was loaded with, for the wrapper that it now gets."""
    return _loaded.pop(optimizer, None)


def wrapped_part(optimizer: Any, record: Record) -> Any:
    """`optimizer`, or the one inside it if the loss scale was put around the wrapper."""
    return innermost(optimizer) if record["is_inside_loss_scale"] else optimizer


def arguments_in(record: Record, model: Any) -> dict[str, Any]:
    """Those of a `ReductionPlan`."""
    layers = list(model._flatten_layers())
    compressors = backend_of(keras_of(model)).Compression
    return {name: record[name] for name in _ARGUMENTS} | {
        "compression": getattr(compressors, record["compression"]),
        "process_set": _process_set_in(record),
        "local_layers": [layers[position] for position in record["local_layers"]],
    }


def resume(optimizer: Any, record: Record | None) -> None:
    """Give the wrapper in `optimizer` the pending passes of `record`."""
    wrapper = wrapper_in(optimizer)
    if record and record["pending"] and wrapper._hvd_passes is not None:
        wrapper._hvd_passes.restore(record["pending"])


def _record_of(optimizer: Any, model: Any) -> Record | None:
    wrapper = wrapper_in(optimizer)
    if wrapper is None:
        return None
    plan, passes = wrapper._hvd_plan, wrapper._hvd_passes
    local = wrapper._agg_helper.local.among(model.weights if model.built else [])
    record = _described(plan, model) | {
        "local_variables": list(itertools.compress(itertools.count(), local)),
        "pending": passes and passes.save(),
    }
    usual: Record = {"local_variables": [], "pending": None, **_described(ReductionPlan(""), model)}
    return None if record == usual else record | {"is_inside_loss_scale": wrapper is not optimizer}


def _described(plan: ReductionPlan, model: Any) -> Record:
    is_local = (any(layer is x for x in plan.local_layers) for layer in model._flatten_layers())
    ranks = None if plan.process_set is global_process_set else plan.process_set.ranks
    return {name: np.asarray(getattr(plan, name)).item() for name in _ARGUMENTS} | {
        "compression": _COMPRESSORS.get(getattr(plan.compression, "__name__", ""), "none"),
        "ranks": ranks,
        "is_member": bool(ranks and _runtime.is_initialized() and _runtime.rank() in ranks),
        "local_layers": list(itertools.compress(itertools.count(), is_local)),
    }


def _process_set_in(record: Record) -> ProcessSet:
    if record["ranks"] is None or not _runtime.is_initialized() or _runtime.size() == 1:
        return global_process_set
    found = _runtime.find_set(record["ranks"])
    if found is None or (record["is_member"] and not found.included()):
        problem = (
            f"the saved optimizer reduced among ranks {record['ranks']}. Add that process set "
            "first and load on its members, or load with Keras and wrap the model's optimizer."
        )
        raise ValueError(explain("load_model", problem))
    return found


def _deliver(optimizer: Any, record: Record | None) -> None:
    if wrapper_in(optimizer) is not None:
        resume(optimizer, record)
    elif record is not None:
        _loaded[optimizer] = record


def _saving_to_store(save_state: Any) -> Any:
    """For .keras and .weights.h5 files, where Keras visits each part of a model in turn."""

    @functools.wraps(save_state)
    def save(part: Any, weights_store: Any, *args: Any, inner_path: str, **kwargs: Any) -> None:
        save_state(part, weights_store, *args, inner_path=inner_path, **kwargs)
        if weights_store and hasattr(part, "compile"):
            records = [_record_of(optimizer, part) for optimizer in optimizers_of(part)]
            if any(records):
                text = np.frombuffer(json.dumps(records).encode(), np.uint8)
                weights_store.make(_path_in(inner_path))["records"] = text

    return save


def _loading_from_store(load_state: Any) -> Any:
    @functools.wraps(load_state)
    def load(part: Any, weights_store: Any, *args: Any, inner_path: str, **kwargs: Any) -> None:
        load_state(part, weights_store, *args, inner_path=inner_path, **kwargs)
        optimizers = optimizers_of(part) if weights_store and hasattr(part, "compile") else []
        if optimizers and "records" in list(
            (entry := weights_store.get(_path_in(inner_path))).keys()
        ):
            records = json.loads(np.array(entry["records"]).tobytes())
            if len(records) == len(optimizers):
                for optimizer, record in zip(optimizers, records, strict=True):
                    _deliver(optimizer, record)

    return load


def _path_in(inner_path: str) -> str:
    return f"{inner_path}/{_KEY}" if inner_path else _KEY


def _saving_to_metadata(model_metadata: Any) -> Any:
    """For .h5 files and Keras 2's SavedModels, which hold one optimizer."""

    @functools.wraps(model_metadata)
    def describe(model: Any, *args: Any, **kwargs: Any) -> Any:
        metadata = model_metadata(model, *args, **kwargs)
        if "training_config" in metadata and (record := _record_of(model.optimizer, model)):
            metadata["training_config"][_KEY] = record
        return metadata

    return describe


def _loading_from_metadata(compile_args: Any) -> Any:
    @functools.wraps(compile_args)
    def read(training_config: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = compile_args(training_config, *args, **kwargs)
        _deliver(arguments["optimizer"], training_config.get(_KEY))
        return arguments

    return read
