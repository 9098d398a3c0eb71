"""The functional collectives whose C++ looks for a back end within the group, and finds none.

Inductor emits them. Their kernels here serve our groups, and hand any other to torch's own.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import _register_work, _resolve_process_group

_TORCHS_OWN = torch._C.DispatchKey.CompositeExplicitAutograd


def _all_gather_into_tensor_out(group: Any, source: Tensor, _: int, *, out: Tensor) -> Tensor:
    _register_work(out, group.all_gather_single(out, source))
    return out


def _batch_p2p_ops(
    group: Any, ops: list[str], peers: list[int], tags: list[int], tensors: list[Tensor]
) -> list[Tensor]:
    results = []
    for op, peer, tag, tensor in zip(ops, peers, tags, tensors, strict=True):
        work = {"isend": group.send, "irecv": group.recv}[op]([tensor], peer, tag)
        results.append(tensor if op == "irecv" else tensor.new_empty(0))
        _register_work(results[-1], work)
    return results


@functools.cache
def serve(ours: type) -> torch.library.Library:
    """The kernels last as long as the result, which the cache keeps."""
    library = torch.library.Library("_c10d_functional", "IMPL")
    for kernel in _all_gather_into_tensor_out, _batch_p2p_ops:
        name = kernel.__name__.removeprefix("_")
        if op := getattr(torch.ops._c10d_functional, name, None):
            for device in "CPU", "CUDA":
                library.impl(name, functools.partial(_route, ours, op.default, kernel), device)
    return library


def _route(ours: type, op: Any, kernel: Callable[..., Any], *values: Any, **named: Any) -> Any:
    *operands, group = values
    if isinstance(group, str):
        group = _resolve_process_group(group)  # type: ignore[arg-type]
    if isinstance(group, ours):
        return kernel(group, *operands, **named)
    return op._op_dk(_TORCHS_OWN, *values, **named)
