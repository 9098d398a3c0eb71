"""The part of a checkpoint that holds the optimizer. Its state is described as if whole."""

import itertools
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from hvd import _runtime
from hvd._storage import Unfit
from hvd.torch._optimizer import load_exactly
from hvd.torch._sharding import (
    base_class,
    local_state_dict,
    parameters_of,
    placement_of,
    sharding_of,
    slices,
)
from hvd.train._checkpoint import model_state, plain, shares
from hvd.train._checkpoint.pieces import Reader, Share, Writer, dtype_name
from hvd.train._checkpoint.plain import Json

_MEND = "Build the optimizer as it was built then, or load without one."


def encode(writer: Writer, model: nn.Module, optimizer: Optimizer) -> Json:
    rest = dict(local_state_dict(optimizer))
    params, names = parameters_of(optimizer), _names(model, optimizer)
    flat_names = [name for group in names for name in group]
    state = {
        str(index): plain.encode(
            entry,
            f"optimizer/{flat_names[index]}",
            partial(_store, writer, optimizer, params[index]),
        )
        for index, entry in rest.pop("state").items()
    }
    foreign = {name: p for name, p in zip(flat_names, params, strict=True) if name.startswith("#")}
    return {
        "class": base_class(optimizer).__name__,
        "names": names,
        "dtypes": [dtype_name(param.dtype) for param in params],
        "state": state,
        "parameters": model_state.encode(writer, "optimizer", foreign, foreign),
        "rest": plain.encode(
            rest, "optimizer", shares.store_whole(writer, writes=_runtime.rank() == 0)
        ),
    }


def decode(reader: Reader, node: Json, model: nn.Module, optimizer: Optimizer) -> "Decoded":
    if node is None:
        raise Unfit("it holds no optimizer. Load without one.")
    if node["class"] != (kind := base_class(optimizer).__name__):
        raise Unfit(f"it holds the state of {node['class']}, not of {kind}. {_MEND}")
    _check_names(node["names"], _names(model, optimizer))
    params = parameters_of(optimizer)
    foreign = {name: params[int(name[1:])] for name in node["parameters"]}
    model_state.check(node["parameters"], foreign)
    state_dict = plain.decode(node["rest"], reader.read) | {"state": {}}
    groups = {index: group for group in state_dict["param_groups"] for index in group["params"]}
    for index, param in enumerate(params):
        if str(index) in node["state"]:
            fetch = partial(_fetch, reader, optimizer, param, node["dtypes"][index], groups[index])
            state_dict["state"][index] = plain.decode(node["state"][str(index)], fetch)
    values = model_state.decode(reader, node["parameters"], foreign)
    return Decoded(optimizer, state_dict, [(foreign[name], values[name]) for name in foreign])


class Decoded(NamedTuple):
    optimizer: Optimizer
    state_dict: dict[str, Any]
    foreign: list[tuple[Tensor, Tensor]]  # each parameter from outside the model, and its value

    def install(self) -> None:
        load_exactly(self.optimizer, self.state_dict)
        for param, value in self.foreign:
            param.detach().copy_(value)


def _store(writer: Writer, optimizer: Optimizer, param: Tensor, tensor: Tensor, key: str) -> Json:
    sharding = sharding_of(optimizer)
    if sharding and sharding.is_slice(tensor, param):
        return writer.add(tensor, key, _sliced_share(optimizer, param), writes=True)
    if tensor.shape == param.shape:
        return shares.store_like(writer, param)(tensor, key)
    if tensor.ndim and placement_of(param):
        raise Unfit(
            f"{key} has shape {tuple(tensor.shape)}, and belongs to a shard of shape "
            f"{tuple(param.shape)}, so it has no place in the whole. Use an elementwise optimizer."
        )
    return shares.store_whole(writer, writes=_runtime.rank() == 0)(tensor, key)


def _fetch(
    reader: Reader,
    optimizer: Optimizer,
    param: Tensor,
    saved_dtype: str,
    group: dict[str, Any],
    reference: Json,
) -> Tensor:
    """State follows its parameter to another dtype only if it had the parameter's."""
    share = _sliced_share(optimizer, param)
    is_elementwise = tuple(reference["shape"]) == share.shape
    tensor = reader.read(reference, share if is_elementwise else None)
    if not tensor.ndim and (not is_elementwise or reference["key"].endswith("/step")):
        # torch keeps counters on the host, where reading them does not wait for a GPU.
        return tensor.to(param.device) if group.get("fused") or group.get("capturable") else tensor
    return tensor.to(param.device, param.dtype if reference["dtype"] == saved_dtype else None)


def _sliced_share(optimizer: Optimizer, param: Tensor) -> Share:
    sharding = sharding_of(optimizer)
    owners = sharding and sharding.owners(param)
    return shares.share_of(param)._replace(span=slices.own_span(param, owners) if owners else None)


def _names(model: nn.Module, optimizer: Optimizer) -> list[list[str]]:
    """By group. A parameter from outside the model is named "#" and its position."""
    known = {param: name for name, param in model.named_parameters()}
    positions = itertools.count()
    return [
        [
            known.get(param, f"#{position}")
            for param, position in zip(group["params"], positions, strict=False)
        ]
        for group in optimizer.param_groups
    ]


def _check_names(saved: list[list[str]], own: list[list[str]]) -> None:
    sizes = [list(map(len, groups)) for groups in (saved, own)]
    if sizes[0] != sizes[1]:
        raise Unfit(f"its optimizer has groups of {sizes[0]} parameters, not {sizes[1]}. {_MEND}")
    for there, here in zip(itertools.chain(*saved), itertools.chain(*own), strict=True):
        if there != here:
            raise Unfit(f"its optimizer has {there!r} where this one has {here!r}. {_MEND}")
