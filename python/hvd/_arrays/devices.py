"""`device_dense` and `device_sparse`: running a collective elsewhere than its tensor lies."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hvd._arrays.lookup import adapter_of
from hvd._common import explain
from hvd._sparse import IndexedSlices, is_sparse

# torch's spelling, or TensorFlow's.
_DEVICE = re.compile(r"/?(?:device:)?(?:(cpu)(?::\d+)?|(?:cuda|gpu)(:\d{1,4})?)")


def run_on(
    operation: str, dense: object, sparse: object, tensor: Any, run: Callable[..., Any]
) -> Any:
    """`run(tensor)` on the device that is named for its layout. The result comes back."""
    for_dense = _parse(operation, "device_dense", dense)
    for_sparse = _parse(operation, "device_sparse", sparse)
    device = for_sparse if is_sparse(tensor) else for_dense
    if device is None:
        return run(tensor)
    if not isinstance(tensor, IndexedSlices):
        return _back(operation, run(_to(operation, tensor, device)), tensor)
    values, indices = (_to(operation, part, device) for part in (tensor.values, tensor.indices))
    result = run(replace(tensor, values=values, indices=indices))
    return replace(
        result,
        values=_back(operation, result.values, tensor.values),
        indices=_back(operation, result.indices, tensor.indices),
    )


def _parse(operation: str, argument: str, device: object) -> str | None:
    """The device as `Adapter.to_device` takes it, or None for wherever the tensor is."""
    if device is None or device == "":
        return None
    match = _DEVICE.fullmatch(str(device).lower())
    if match is None:
        problem = f"{argument} is {device!r}. Pass 'cpu', 'cuda', 'cuda:0' or '/gpu:0'."
        raise ValueError(explain(operation, problem))
    return match[1] or "cuda" + (match[2] or "")


def _to(operation: str, value: Any, device: str) -> Any:
    adapter = adapter_of(operation, value)
    try:
        return adapter.to_device(value, device)
    except (ImportError, RuntimeError, AssertionError) as error:  # the last is torch's own
        problem = f"the tensor cannot move to {device} ({error}). Name a device that it can reach."
        raise ValueError(explain(operation, problem)) from error


def _back(operation: str, result: Any, given: Any) -> Any:
    return adapter_of(operation, result).to_device(
        result, adapter_of(operation, given).device_of(given)
    )
