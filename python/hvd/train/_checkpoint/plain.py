"""Plain data as JSON, with its types intact. Decoding builds only the types that are named here.

A JSON object is always a tagged value, so no dictionary of the user's can be mistaken for one.
"""

import base64
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvd._storage import Unfit

Json = Any

_MAPPINGS: dict[str, type] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_MAPPING_TAGS = {kind: tag for tag, kind in _MAPPINGS.items()} | {defaultdict: "dict"}


def encode(value: Any, where: str, store: Callable[[Tensor, str], Json]) -> Json:
    """`where` names the value. `store(tensor, where)` keeps a tensor and returns a reference."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind in (list, tuple, torch.Size):
        items = [encode(item, f"{where}/{index}", store) for index, item in enumerate(value)]
        return items if kind is list else {"tuple": items}
    if kind in _MAPPING_TAGS:
        pairs = [
            [encode(key, where, store), encode(item, f"{where}/{key}", store)]
            for key, item in value.items()
        ]
        return {_MAPPING_TAGS[kind]: pairs}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        array = np.asarray(value)
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        data = torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy())
        return {tag: [array.dtype.str, list(array.shape), store(data, where)]}
    if isinstance(value, Tensor) and value.layout is torch.strided:
        return {"tensor": store(value, where)}
    if isinstance(value, Tensor) and value.is_sparse:
        parts = store(value._indices(), f"{where}/indices"), store(value._values(), where)
        return {"sparse": [*parts, list(value.shape)]}
    raise Unfit(
        f"{where} is a {kind.__qualname__}, which could not be loaded without running code. Use "
        "tensors, arrays, numbers, strings, bytes and None, in lists, tuples and dictionaries."
    )


def decode(node: Json, fetch: Callable[[Json], Any]) -> Any:
    """Undo `encode`. `fetch` turns a reference back into its tensor."""
    if isinstance(node, list):
        return [decode(item, fetch) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, body),) = node.items()
    if tag in _MAPPINGS:
        return _MAPPINGS[tag]({decode(key, fetch): decode(item, fetch) for key, item in body})
    match tag:
        case "float":
            return float(body)
        case "bytes":
            return base64.b64decode(body)
        case "tuple":
            return tuple(decode(body, fetch))
        case "tensor":
            return fetch(body)
        case "array" | "scalar":
            dtype, shape, data = body
            array = np.frombuffer(bytearray(fetch(data).cpu().numpy()), dtype).reshape(shape)
            return array if tag == "array" else array[()]
        case "sparse":
            indices, values, shape = body
            parts = fetch(indices), fetch(values)
            return torch.sparse_coo_tensor(*parts, shape, check_invariants=True)
    raise Unfit(f"it holds a value of the unknown kind {tag!r}. Restore it from a copy.")
