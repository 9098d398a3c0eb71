"""torch tensors. Imported only once a caller has passed one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch._C import _is_tracing
from torch.autograd import forward_ad
from torch.utils import _python_dispatch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from hvd._arrays import gpu, torch_checks, torch_profiler
from hvd._common import explain

_HAS_C_EXCHANGE = hasattr(torch.Tensor, "__dlpack_c_exchange_api__")
# If `hold` cannot ask this, all tensors take the way through `buffer`.
_CAN_HOLD = _HAS_C_EXCHANGE and hasattr(_python_dispatch, "_is_in_torch_dispatch_mode")


class TorchAdapter:
    types: tuple[type, ...] = (torch.Tensor,)
    plain_types: tuple[type, ...] = (torch.Tensor, torch.nn.Parameter) if _CAN_HOLD else ()

    def hold(self, value: Any, size: int) -> object:
        # This is a fifth of a small allreduce, so it only asks whether `buffer` must look closer.
        if (
            value.is_neg()
            or forward_ad._current_level >= 0
            or _is_tracing()
            or _python_dispatch._is_in_torch_dispatch_mode
        ):
            return None
        storage = value.untyped_storage()
        if offset := value.storage_offset():
            # Without an offset, the address that the core has seen shows that the storage is real.
            if value.data_ptr() == offset * value.itemsize:
                return None
            size += offset * value.itemsize
        return storage if size <= storage.nbytes() else None

    def still_holds(self, owner: Any, address: int) -> bool:
        return bool(0 <= address - owner.data_ptr() < owner.nbytes())

    note_writes = staticmethod(torch._C._increment_version)  # the public one takes twice as long

    def buffer(self, operation: str, value: Any, written: bool) -> Any:
        torch_checks.check(operation, value)
        # A tensor of our own keeps the storage even if the caller rebinds `value.data`.
        buffer = value.detach()
        if buffer._is_zerotensor():  # autograd's zeros, which have no memory
            buffer = torch.zeros(buffer.shape, dtype=buffer.dtype, device=buffer.device)
        torch_checks.check_memory(operation, buffer)
        if buffer.is_conj() or buffer.is_neg():
            buffer = buffer.resolve_conj().resolve_neg()
        if not buffer.is_contiguous():
            steps = zip(value.shape, value.stride(), strict=True)
            if written and any(length > 1 and not stride for length, stride in steps):
                problem = f"the tensor is expanded (strides {value.stride()}). Pass a clone."
                raise ValueError(explain(operation, problem))
            buffer = buffer.contiguous()
        return buffer if buffer.is_cpu else _within_reach(buffer)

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
        if given._is_zerotensor():
            given.data = _for_current_stream(buffer).to(given.device)
        elif buffer.data_ptr() != given.data_ptr():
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
        if not _is_tracing():  # under which sizes are tensors
            torch_checks.check_length("compress", value)
        return value.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)

    def device_of(self, value: Any) -> str:
        return str(value.device)

    def to_device(self, value: Any, device: str) -> Any:
        torch_checks.check_length("allreduce", value)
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


torch_profiler.follow()
