"""torch tensors. Imported only once a caller has passed one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from hvd._arrays import gpu
from hvd._common import explain

_HAS_C_EXCHANGE = hasattr(torch.Tensor, "__dlpack_c_exchange_api__")


class TorchAdapter:
    types: tuple[type, ...] = (torch.Tensor,)
    plain_types: tuple[type, ...] = (torch.Tensor, torch.nn.Parameter) if _HAS_C_EXCHANGE else ()

    def hold(self, value: Any) -> object:
        return None if value.is_neg() else value.untyped_storage()

    def still_holds(self, owner: Any, address: int) -> bool:
        return bool(0 <= address - owner.data_ptr() < owner.nbytes())

    note_write: Any = staticmethod(torch.autograd.graph.increment_version)

    def buffer(self, operation: str, value: Any, written: bool) -> Any:
        on_host = value.is_cpu
        if (
            value.layout is not torch.strided
            or value.is_quantized
            or (not on_host and value.is_meta)
        ):
            problem = (
                f"got a tensor with layout {value.layout} and dtype {value.dtype} on "
                f"{value.device}. Pass a dense tensor that holds plain data."
            )
            raise ValueError(explain(operation, problem))
        # A tensor of our own keeps the storage even if the caller rebinds `value.data`.
        buffer = value.detach()
        if buffer.is_conj() or buffer.is_neg():
            buffer = buffer.resolve_conj().resolve_neg()
        if not buffer.is_contiguous():
            steps = zip(value.shape, value.stride(), strict=True)
            if written and any(length > 1 and not stride for length, stride in steps):
                problem = f"the tensor is expanded (strides {value.stride()}). Pass a clone."
                raise ValueError(explain(operation, problem))
            buffer = buffer.contiguous()
        return buffer if on_host else _within_reach(buffer)

    def exported(self, buffer: Any) -> object:
        if not buffer.is_cpu:
            dtype = str(buffer.dtype).removeprefix("torch.")
            stream = torch.cuda.current_stream(buffer.device).cuda_stream
            return gpu.Buffer(
                buffer, buffer.data_ptr(), dtype, buffer.element_size(), buffer.shape, stream
            )
        if _HAS_C_EXCHANGE:
            return buffer
        # Older releases of torch cannot describe bool or 8-bit floats in DLPack.
        if buffer.dtype is torch.bool:
            return buffer.numpy()
        if buffer.is_floating_point() and buffer.element_size() == 1:
            return buffer.view(torch.uint8).numpy().view([(str(buffer.dtype), "V1")])
        return to_dlpack(buffer)

    def empty(self, like: Any, shape: Sequence[int] | None = None) -> Any:
        return torch.empty_like(like) if shape is None else like.new_empty(shape)

    def adopt(self, memory: npt.NDArray[np.uint8], like: Any, shape: Sequence[int]) -> Any:
        return like.new_empty(0).set_(torch.from_numpy(memory).untyped_storage(), 0, shape)

    def result(self, buffer: Any, given: Any) -> Any:
        return buffer if given.is_cpu else _for_current_stream(buffer).to(given.device)

    def write_back(self, buffer: Any, given: Any) -> Any:
        if buffer.data_ptr() != given.data_ptr():
            given.detach().copy_(_for_current_stream(buffer))
        elif not given.is_inference():
            # Autograd must learn that what it saved has changed.
            torch.autograd.graph.increment_version(given)
        return given

    def counts(self, values: Sequence[int], like: object) -> Any:
        device = like.device if isinstance(like, torch.Tensor) else "cpu"
        return torch.tensor(values, dtype=torch.int32, device=device)

    def is_floating(self, value: Any) -> bool:
        return bool(value.is_floating_point())

    def cast(self, value: Any, dtype: Any) -> Any:
        return value.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)

    def device_of(self, value: Any) -> str:
        return str(value.device)

    def to_device(self, value: Any, device: str) -> Any:
        return value if device == "cuda" and value.is_cuda else value.to(device)


ADAPTER = TorchAdapter()


def _within_reach(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor from outside host memory, on the current GPU if it can be, else on the host."""
    if not tensor.is_cuda or torch.version.hip:
        gpu.note_staging(f"tensors on {tensor.device}", "it has kernels for NVIDIA's GPUs only.")
        return tensor.cpu()
    current = gpu.device_for(tensor.get_device())
    if current is None:
        return tensor.cpu()
    return tensor if current == tensor.get_device() else tensor.cuda(current)


def _for_current_stream(buffer: torch.Tensor) -> torch.Tensor:
    """Tell torch's allocator of this stream's use: the call may have begun under another."""
    if buffer.is_cuda:
        buffer.record_stream(torch.cuda.current_stream(buffer.device))
    return buffer
