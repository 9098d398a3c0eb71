"""Whether ranks that should be replicas hold the same weights, and step them alike.

Ranks compare checksums. Only a tensor whose checksums differ travels, to see whether that is just
the rounding in which unlike processors differ.
"""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hvd import _collectives, _runtime
from hvd._process_set import ProcessSet, global_process_set
from hvd.torch._checksum import checksums
from hvd.torch._sharding import looks_like_slice, replicas_of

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
                is_slice = looks_like_slice(value, param)
                held[f"{key} of {names[param]}"] = None if is_slice else value, param
    return held


def first_unlike(
    operation: str, held: Held, within: ProcessSet = global_process_set, *, exact: bool = False
) -> str | None:
    """Says which value differs between replicas, if any. All of `within` get the same answer.

    Cost: a pass over each tensor on its device, and two small collectives in each set of replicas.
    """
    values: dict[ProcessSet, dict[str, Any]] = {within: {}}
    for name, (value, param) in held.items():
        if (replicas := within if param is None else replicas_of(param, within)) is not None:
            values.setdefault(replicas, {})[name] = value
    found = [
        f"{name} differs between ranks {(replicas.ranks or [])[0]} and {_runtime.rank()}"
        for replicas in sorted(values, key=lambda each: each.ranks or [])
        for name in _unlike(operation, values[replicas], replicas, exact)
    ]
    everyones = _collectives.allgather_object(found[:1], f"{operation}.unlike", within)
    return next((each for first in everyones for each in first), None)


def _unlike(operation: str, values: dict[str, Any], replicas: ProcessSet, exact: bool) -> list[str]:
    """The names of values that this rank has otherwise than the first of `replicas`."""
    own, root = {name: _summary(value) for name, value in values.items()}, (replicas.ranks or [])[0]
    roots = _collectives.broadcast_object(own, root, f"{operation}.summaries", replicas)
    pairs = {name: (own.get(name, _Summary()), roots.get(name, _Summary())) for name in own | roots}
    unequal = [name for name, (here, there) in pairs.items() if here != there]
    if exact:
        return unequal
    unlike = [name for name, (here, there) in pairs.items() if here.form != there.form]
    reports = _collectives.allgather_object((unequal, unlike), f"{operation}.unequal", replicas)
    if not any(names for _, names in reports):  # so the tensors have one shape on all
        for name in dict.fromkeys(name for names, _ in reports for name in names):
            tensor = values[name].detach()
            first = _collectives.broadcast(tensor, root, f"{operation}.unequal.values", replicas)
            unlike += [] if _is_close(tensor, first) else [name]
    return unlike


def _numbers(value: Any) -> Any:
    """Without the device, which is each rank's own."""
    if isinstance(value, tuple):
        return [_numbers(item) for item in value]
    if isinstance(value, Tensor):
        return value.tolist()
    return float(value) if isinstance(value, numbers.Real) else None


class _Summary(NamedTuple):
    form: object = None  # what no rounding changes
    checksum: object = None


def _summary(value: object) -> _Summary:
    if not isinstance(value, Tensor):
        return _Summary(repr(value) if isinstance(value, numbers.Number | str) else None)
    if type(value) not in (Tensor, nn.Parameter) or value.layout is not torch.strided:
        return _Summary()  # lazy, sparse or packed
    form = tuple(value.shape), str(value.dtype)
    if value.is_meta or value.is_quantized:
        return _Summary(form)
    [checksum] = checksums([value])
    rounds = (value.is_floating_point() or value.is_complex()) and value.element_size() > 1
    return _Summary(form, checksum) if rounds else _Summary((form, checksum))


def _is_close(own: Tensor, roots: Tensor) -> bool:
    """To half of the digits of the largest element."""
    largest = roots.abs().nan_to_num(0, 0).max().item()
    return torch.allclose(own, roots, 0, torch.finfo(own.dtype).eps ** 0.5 * largest, True)
