"""The arrays that are timed: NumPy's or CuPy's, or torch's where those will not do."""

import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from hvd._arrays import adapter_of

DEVICES = ("cpu", "cuda")
DTYPES = (
    "int8",
    "uint8",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
)


def item_bytes(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


def host_dtype(dtype: str) -> str:
    """The NumPy dtype that holds every value of `dtype`."""
    return "float32" if dtype == "bfloat16" else dtype


def choose_gpu(local_rank: int) -> str:
    """This rank's device. Ranks share GPUs if there are too few. Raises LookupError for none."""
    try:
        if _has("cupy"):
            import cupy

            count = cupy.cuda.runtime.getDeviceCount()
        else:
            import torch

            count = torch.cuda.device_count()
    except ImportError as error:
        raise LookupError(f"that needs CuPy or torch ({error})") from None
    except RuntimeError as error:
        raise LookupError(f"there is no usable GPU ({error})") from None
    if count == 0:
        raise LookupError("there is no usable GPU")
    return f"cuda:{local_rank % count}"


def make(values: npt.NDArray[Any], dtype: str, device: str) -> Any:
    array: Any = values
    if dtype == "bfloat16" or (device != "cpu" and not _has("cupy")):
        import torch

        array = torch.from_numpy(values).to(getattr(torch, dtype))
    return adapter_of("hvd-bench", array).to_device(array, device)


def read(array: Any) -> npt.NDArray[Any]:
    array = adapter_of("hvd-bench", array).to_device(array, "cpu")
    if not isinstance(array, np.ndarray):
        array = (array.float() if str(array.dtype) == "torch.bfloat16" else array).numpy()
    values: npt.NDArray[Any] = array
    return values


def waiter(dtype: str, device: str) -> Callable[[], object]:
    """A function that returns once the current stream of such arrays is idle."""
    if device == "cpu":
        return lambda: None
    element = make(np.zeros(1, host_dtype(dtype)), dtype, device)
    return lambda: read(element)


def _has(module: str) -> bool:
    return importlib.util.find_spec(module) is not None
