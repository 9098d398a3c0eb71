"""The part of a checkpoint that holds the optimizer. Its state is described as if whole."""

import itertools
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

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
from hvd.train._checkpoint import plain, shares
from hvd.train._checkpoint.model_state import ModelState, check_shape
from hvd.train._checkpoint.pieces import Reader, Share, Writer, dtype_name
from hvd.train._checkpoint.plain import Json

_MEND = "Build the optimizer as it was built then, or load without one."
_COUNTERS = "/step", "/mu_product"  # the second is NAdam's

Parameters = Mapping[str, Tensor]  # the model's, by their plain names


def encode(writer: Writer, model: ModelState, optimizer: Optimizer) -> Json:
    rest, known = dict(local_state_dict(optimizer)), model.parameters()
    params, names = parameters_of(optimizer), _names(known, optimizer)
    flat_names = [name for group in names for name in group]
    state = {
        str(index): plain.encode(
            entry,
            f"optimizer/{flat_names[index]}",
            partial(_store, writer, optimizer, params[index]),
        )
        for index, entry in rest.pop("state").items()
    }
    return {
        "class": base_class(optimizer).__name__,
        "names": names,
        "dtypes": [dtype_name(param.dtype) for param in params],
        "frozen": [index for index, param in enumerate(params) if not param.requires_grad],
        "state": state,
        "parameters": {
            name: plain.encode(param, f"optimizer/{name}", shares.store_like(writer, param))
            for name, param in _foreign(known, optimizer).items()
        },
        "rest": plain.encode(rest, "optimizer", shares.store_whole(writer)),
    }


def load(reader: Reader, node: Json, model: ModelState, optimizer: Optimizer) -> None:
    """After the model has been loaded, which may give its parameters their shapes."""
    if node is None:
        raise Unfit("it holds no optimizer. Load without one.")
    if node["class"] != (kind := base_class(optimizer).__name__):
        raise Unfit(f"it holds the state of {node['class']}, not of {kind}. {_MEND}")
    known = model.parameters()
    state_dict = plain.decode(node["rest"], reader.read) | {"state": {}}
    _add_groups(node, state_dict["param_groups"], known, optimizer)
    _check_names(node, known, optimizer)
    for name, param in _foreign(known, optimizer).items():
        saved, share = node["parameters"][name], shares.share_of(param)
        check_shape(name, saved, share.shape)
        param.detach().copy_(plain.decode(saved, partial(reader.read, share=share)))
    groups = {index: group for group in state_dict["param_groups"] for index in group["params"]}
    for index, param in enumerate(parameters_of(optimizer)):
        if str(index) in node["state"]:
            fetch = partial(_fetch, reader, optimizer, param, node["dtypes"][index], groups[index])
            state_dict["state"][index] = plain.decode(node["state"][str(index)], fetch)
    load_exactly(optimizer, state_dict)


def _add_groups(
    node: Json, groups: list[dict[str, Any]], known: Parameters, optimizer: Optimizer
) -> None:
    """Add the groups that the optimizer gained in training, as when a backbone is thawed."""
    frozen = set(node.get("frozen", ()))
    for names, group in list(zip(node["names"], groups, strict=True))[
        len(optimizer.param_groups) :
    ]:
        held = set(parameters_of(optimizer))
        if any(name not in known or known[name] in held for name in names):
            return
        for index, name in zip(group["params"], names, strict=True):
            known[name].requires_grad_(index not in frozen)
        optimizer.add_param_group(group | {"params": [known[name] for name in names]})


def _store(writer: Writer, optimizer: Optimizer, param: Tensor, tensor: Tensor, key: str) -> Json:
    sharding = sharding_of(optimizer)
    if sharding and sharding.is_slice(tensor, param):
        return writer.add(tensor, key, _sliced_share(optimizer, param), None)
    if tensor.shape == param.shape:
        return shares.store_like(writer, param)(tensor, key)
    if tensor.ndim and placement_of(param):
        raise Unfit(
            f"{key} has shape {tuple(tensor.shape)}, and belongs to a shard of shape "
            f"{tuple(param.shape)}, so it has no place in the whole. Use an elementwise optimizer."
        )
    return shares.store_whole(writer)(tensor, key)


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
    if not tensor.ndim and reference["key"].rstrip("'").endswith(_COUNTERS):
        # torch keeps counters on the host, where reading them does not wait for a GPU.
        return tensor.to(param.device) if group.get("fused") or group.get("capturable") else tensor
    follows = reference["dtype"] == saved_dtype and (tensor.ndim or is_elementwise)
    return tensor.to(param.device, param.dtype if follows else None)


def _sliced_share(optimizer: Optimizer, param: Tensor) -> Share:
    sharding = sharding_of(optimizer)
    owners = sharding and sharding.owners(param)
    return shares.share_of(param)._replace(span=slices.own_span(param, owners) if owners else None)


def _names(known: Parameters, optimizer: Optimizer) -> list[list[str]]:
    """By group. A parameter from outside the model is named "#" and its position."""
    first_names = {param: name for name, param in reversed(list(known.items()))}
    positions = itertools.count()
    return [
        [
            first_names.get(param, f"#{position}")
            for param, position in zip(group["params"], positions, strict=False)
        ]
        for group in optimizer.param_groups
    ]


def _foreign(known: Parameters, optimizer: Optimizer) -> dict[str, Tensor]:
    """The parameters from outside the model."""
    inside = set(known.values())
    return {f"#{i}": p for i, p in enumerate(parameters_of(optimizer)) if p not in inside}


def _check_names(node: Json, known: Parameters, optimizer: Optimizer) -> None:
    saved, own = node["names"], _names(known, optimizer)
    sizes = [list(map(len, groups)) for groups in (saved, own)]
    if sizes[0] != sizes[1]:
        raise Unfit(f"its optimizer has groups of {sizes[0]} parameters, not {sizes[1]}. {_MEND}")
    for there, here in zip(itertools.chain(*saved), itertools.chain(*own), strict=True):
        # The model has taken an entry of a name that it lacks, so a load hook has renamed that.
        is_renamed = there not in known and there not in node["parameters"] and here in known
        if there != here and not is_renamed:
            raise Unfit(f"its optimizer has {there!r} where this one has {here!r}. {_MEND}")
