"""Whether ranks that should be replicas hold the same weights, and step them alike.

Ranks compare a sample of each tensor, so the cost does not grow with its size. That finds another
seed, another file or another history, and passes the rounding in which unlike processors differ.
"""

import numbers
from collections.abc import Mapping
from typing import Any, Final, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hvd import _collectives, _runtime
from hvd._process_set import ProcessSet, global_process_set
from hvd.torch._sharding import replicas_of

# More elements find a smaller patch that differs, and make the message longer.
_SAMPLE: Final = 64

Held = Mapping[str, tuple[object, Tensor | None]]  # values, each with its parameter if it has one


def weights(params: Mapping[str, Tensor]) -> Held:
    return {name: (param, param) for name, param in params.items()}


def optimizer_state(optimizer: Optimizer, names: Mapping[Tensor, str]) -> Held:
    """The options, and the state but for slices of it."""
    held: dict[str, tuple[object, Tensor | None]] = {}
    for index, group in enumerate(optimizer.param_groups):
        for key, value in group.items():
            if isinstance(value, numbers.Number | tuple | Tensor):
                held[f"{key} of group {index}"] = repr(_numbers(value)), None
        for param in group["params"]:
            held[names[param]] = None, param  # a rank without state must still meet its replicas
            for key, value in optimizer.state.get(param, {}).items():
                # By its shape, since an unpickled optimizer does not know that it is sharded.
                is_slice = (
                    isinstance(value, Tensor) and value.ndim == 1 and value.shape != param.shape
                )
                held[f"{key} of {names[param]}"] = None if is_slice else value, param
    return held


def first_unlike(
    operation: str, held: Held, within: ProcessSet = global_process_set, *, exact: bool = False
) -> str | None:
    """Says which value differs between replicas, if any. All of `within` get the same answer.

    Cost: a broadcast in each set of replicas, and a small allgather.
    """
    samples: dict[ProcessSet, dict[str, Any]] = {within: {}}
    for name, (value, param) in held.items():
        if (replicas := within if param is None else replicas_of(param, within)) is not None:
            samples.setdefault(replicas, {})[name] = _sample(value)
    found = []
    for replicas in sorted(samples, key=lambda each: each.ranks or []):
        own, root = samples[replicas], (replicas.ranks or [])[0]
        roots = _collectives.broadcast_object(own, root, f"{operation}.samples", replicas)
        found += [
            f"{name} differs between ranks {root} and {_runtime.rank()}"
            for name in own | roots
            if not _is_alike(own.get(name), roots.get(name), exact)
        ]
    everyones = _collectives.allgather_object(found[:1], f"{operation}.unlike", within)
    return next((each for first in everyones for each in first), None)


def _numbers(value: Any) -> Any:
    """Without the device, which is each rank's own."""
    if isinstance(value, tuple):
        return [_numbers(item) for item in value]
    if isinstance(value, Tensor):
        return value.tolist()
    return float(value) if isinstance(value, numbers.Real) else None


class _Sample(NamedTuple):
    elements: Any  # an array
    tolerance: float  # as a share of the largest


def _sample(value: object) -> _Sample | str | None:
    if not isinstance(value, Tensor):
        return repr(value) if isinstance(value, numbers.Number | str) else None
    if type(value) not in (Tensor, nn.Parameter) or value.layout is not torch.strided:
        return None  # lazy, sparse or packed
    # An odd step, or the sample of a matrix would often lie in one column.
    spread = value.detach().reshape(-1)[:: value.numel() // _SAMPLE | 1]
    is_inexact = value.is_floating_point() or value.is_complex()
    tolerance = torch.finfo(value.dtype).eps ** 0.5 if is_inexact else 0  # half of the digits
    return _Sample(np.array(spread.tolist()), tolerance)


def _is_alike(own: _Sample | str | None, roots: _Sample | str | None, exact: bool) -> bool:
    if not isinstance(own, _Sample) or not isinstance(roots, _Sample):
        return type(own) is type(roots) and own == roots
    if own.elements.tobytes() == roots.elements.tobytes():
        return True
    if exact or own.elements.shape != roots.elements.shape:
        return False
    largest = np.abs(roots.elements[np.isfinite(roots.elements)]).max(initial=0)
    return bool(np.allclose(own.elements, roots.elements, 0, own.tolerance * largest, True))
