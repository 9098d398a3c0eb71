"""Which torch tensors the core can work on.

The core reads and writes memory behind torch's back. So the memory must be there, and nothing may
rely on seeing every operation, as tracers and forward-mode differentiation do.
"""

import torch
from torch.autograd import forward_ad

from hvd._common import explain

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch  # torch 2.1 shows no mode for a trace made there


def check(operation: str, tensor: torch.Tensor) -> None:
    """Raise unless a collective on the memory of `tensor` is all that the caller can mean."""
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_meta:
        problem = (
            f"got a {type(tensor).__qualname__} with layout {tensor.layout} and dtype "
            f"{tensor.dtype} on {tensor.device}. Pass a dense tensor that holds plain data."
        )
    elif tensor.is_nested:
        problem = "got a nested tensor. Pass its parts, or pad it."
    elif recorder := _recorder():
        problem = f"{recorder} cannot record this call. Make it outside the traced code."
    elif _has_tangent(tensor):
        problem = "it has no forward-mode derivative. Differentiate in reverse mode, or detach."
    else:
        return
    raise ValueError(explain(operation, problem))


def check_memory(operation: str, tensor: torch.Tensor) -> None:
    """Raise unless every element of `tensor` has memory."""
    if check_length(operation, tensor) or not tensor.numel():
        return
    if type(tensor) is not torch.Tensor:
        problem = (
            f"got a {type(tensor).__qualname__}, which has no memory of its own. Pass the plain "
            "tensor that it stands for, such as a DTensor's to_local()."
        )
        raise TypeError(explain(operation, problem))
    problem = (
        "the tensor has no memory of its own, as under vmap, grad and torch.func's other "
        "transforms. Make this call on what the transform returns."
    )
    raise ValueError(explain(operation, problem))


def check_length(operation: str, tensor: torch.Tensor) -> bool:
    """Raise if the storage is too short, which torch would not notice. False if there is none."""
    held = _bytes_held(tensor)
    if held is not None and tensor.numel() and held < (needed := _bytes_needed(tensor)):
        problem = (
            f"the tensor needs {needed} bytes, and its storage has {held}. It has been freed or "
            "shrunk, as offloading does. Restore it first."
        )
        raise ValueError(explain(operation, problem))
    return held is not None


def _has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def _recorder() -> str | None:
    if torch._C._is_tracing():
        return "torch.jit.trace"
    if torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack():
        # Other modes, such as a count of operations, lose nothing by missing a collective.
        from torch.fx.experimental import proxy_tensor  # slow to import

        find = getattr(proxy_tensor, "get_proxy_mode", proxy_tensor.get_innermost_proxy_mode)
        is_before_dispatch = torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        if find() is not None or is_before_dispatch:
            return "torch.export or make_fx"
    return None


def _bytes_held(tensor: torch.Tensor) -> int | None:
    """The size of the storage; or None if that is missing or only pretends to have one."""
    try:
        storage = tensor.untyped_storage()
        # Devices that hide their memory, as XLA's do, give it up when asked for a copy.
        if not (tensor.is_cpu or tensor.is_cuda):
            return _bytes_needed(tensor)
        if type(tensor) is not torch.Tensor and storage.device.type == "meta":
            return None
        held = storage.nbytes()
        return None if held and not storage.data_ptr() else held
    except RuntimeError:
        return None


def _bytes_needed(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return (int(tensor.storage_offset()) + tensor.numel()) * tensor.element_size()
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (int(tensor.storage_offset()) + last + 1) * tensor.element_size()
