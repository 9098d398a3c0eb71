"""The part of a checkpoint that holds a state dict of the model."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hvd import _runtime
from hvd._storage import Unfit
from hvd.train._checkpoint import plain, shares
from hvd.train._checkpoint.pieces import Reader, Writer
from hvd.train._checkpoint.plain import Json

_MEND = "Build the model as it was built then, or pass another path."


def encode(writer: Writer, where: str, values: Mapping[str, Any], live: Mapping[str, Any]) -> Json:
    """`live` is the model's own state dict, whose tensors know their placement."""
    nodes = {}
    for name, value in values.items():
        if _has_fixed_shape(name, live[name]):
            store = shares.store_like(writer, live[name])
        else:
            store = shares.store_whole(writer, writes=_runtime.rank() == 0)
        nodes[name] = plain.encode(value, f"{where}/{name}", store)
    return nodes


def check(nodes: Json, live: Mapping[str, Any]) -> None:
    """Raise unless `nodes` were saved from a model with the same entries and full shapes."""
    for names, place in (live.keys() - nodes, "lacks"), (nodes.keys() - live, "has a surplus"):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise Unfit(f"it is from another model: it {place} {min(names)!r}{more}. {_MEND}")
    for name, value in live.items():
        if _has_fixed_shape(name, value):
            node = nodes[name]
            saved = tuple(node["tensor"]["shape"]) if _is_tensor(node) else None
            if saved != (shape := shares.share_of(value).shape):
                problem = f"{name!r} has shape {saved} there and {shape} here"
                raise Unfit(f"it is from another model: {problem}. {_MEND}")


def decode(reader: Reader, nodes: Json, live: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for name, node in nodes.items():
        share = shares.share_of(live[name]) if _has_fixed_shape(name, live[name]) else None
        values[name] = plain.decode(node, partial(reader.read, share=share))
    return values


def _has_fixed_shape(name: str, value: object) -> bool:
    is_dense = isinstance(value, Tensor) and value.layout is torch.strided
    return is_dense and not name.endswith("_extra_state")


def _is_tensor(node: Json) -> bool:
    return isinstance(node, dict) and "tensor" in node
