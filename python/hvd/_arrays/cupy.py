"""CuPy arrays. Imported only once a caller has passed one.

CuPy allocates and computes on the thread's current GPU, so each step selects its array's own.
"""

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np
import numpy.typing as npt

from hvd._arrays.gpu import Buffer, device_for
from hvd._arrays.numpy import NumPyAdapter
from hvd._common import explain


class CuPyAdapter(NumPyAdapter):
    """Its buffers are NumPy's if they must go through host memory."""

    types = (cupy.ndarray,)

    def buffer(self, operation: str, value: Any, written: bool) -> Any:
        if not value.flags.c_contiguous or value.data.ptr % value.dtype.alignment:
            steps = zip(value.shape, value.strides, strict=True)
            if written and any(length > 1 and not stride for length, stride in steps):
                problem = f"the array is broadcast (strides {value.strides}). Pass a copy."
                raise ValueError(explain(operation, problem))
            with value.device:
                value = value.copy(order="C")
        return _moved(value, device_for(value.device.id))

    def exported(self, buffer: Any) -> object:
        if isinstance(buffer, np.ndarray):
            return buffer
        with buffer.device:
            stream = cupy.cuda.get_current_stream().ptr
        dtype = buffer.dtype
        return Buffer(buffer, buffer.data.ptr, dtype.name, dtype.itemsize, buffer.shape, stream)

    def empty(self, like: Any, shape: Sequence[int] | None = None) -> Any:
        if isinstance(like, np.ndarray):
            return super().empty(like, shape)
        with like.device:
            return cupy.empty(like.shape if shape is None else shape, like.dtype)

    def result(self, buffer: Any, given: Any) -> Any:
        return _moved(buffer, given.device.id)

    def write_back(self, buffer: Any, given: Any) -> Any:
        if buffer is not given:
            with given.device:
                buffer = _moved(buffer, given.device.id)
                cupy.copyto(given, buffer)
                # The buffer is about to return to the pool of a stream that may be another.
                cupy.cuda.get_current_stream().synchronize()
        return given

    def counts(self, values: Sequence[int], like: object) -> Any:
        counts: npt.NDArray[np.int32] = super().counts(values, like)
        return _moved(counts, like.device.id) if isinstance(like, cupy.ndarray) else counts

    def cast(self, value: Any, dtype: Any) -> Any:
        with value.device:
            return super().cast(value, dtype)

    def device_of(self, value: Any) -> str:
        return f"cuda:{value.device.id}"

    def to_device(self, value: Any, device: str) -> Any:
        if device == "cpu":
            return _moved(value, None)
        if device == "cuda" and isinstance(value, cupy.ndarray):
            return value
        return _moved(value, int(device.partition(":")[2] or cupy.cuda.Device().id))


ADAPTER = CuPyAdapter()


def _moved(array: Any, gpu: int | None) -> Any:
    """The array on `gpu`, or for None in host memory. Copies are ordered with current streams."""
    if isinstance(array, cupy.ndarray):
        if array.device.id == gpu:
            return array
        # By way of the host, because CuPy's copy between GPUs follows the streams of neither.
        with array.device:
            array = array.get()
    if gpu is None:
        return array
    with cupy.cuda.Device(gpu):
        return cupy.array(array, order="C")
