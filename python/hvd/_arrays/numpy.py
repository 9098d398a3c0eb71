"""NumPy arrays, and scalars by way of 0-d arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from hvd import _frameworks
from hvd._common import explain


class NumPyAdapter:
    types: tuple[type, ...] = (np.ndarray,)
    plain_types: tuple[type, ...] = (np.ndarray,)

    def hold(self, value: Any, size: int) -> object:
        return value

    def still_holds(self, owner: Any, address: int) -> bool:
        return True

    def note_writes(self, values: Sequence[Any], /) -> None:
        pass

    def buffer(self, operation: str, value: Any, written: bool) -> Any:
        flags, dtype = value.flags, value.dtype
        if written and not flags.writeable:
            problem = f"the array is read-only. Pass a copy{_or_out_of_place(operation)}."
            raise ValueError(explain(operation, problem))
        if dtype.hasobject:
            problem = (
                f"the array's dtype, {dtype}, holds Python objects. Convert it to a numeric "
                "dtype, or use broadcast_object or allgather_object."
            )
            raise ValueError(explain(operation, problem))
        # Not `np.ma.is_masked`, which fails on a structured dtype.
        if type(value) is not np.ndarray and (masked := np.count_nonzero(np.ma.getmask(value))):
            problem = f"the array has {masked} masked elements, and its mask would " + (
                "hide the result. Write into a plain array. Pass array.filled(value) if its "
                "values are also the input."
                if written
                else "be lost. Pass array.filled(value), or send it as an object."
            )
            raise ValueError(explain(operation, problem))
        if flags.c_contiguous and flags.aligned and dtype.isnative:
            return value
        return np.array(value, dtype=dtype.newbyteorder("="), order="C")

    def exported(self, buffer: Any) -> object:
        return buffer

    def empty(self, like: Any, shape: Sequence[int] | None = None) -> Any:
        return np.empty(like.shape if shape is None else shape, like.dtype)

    def adopt(self, memory: npt.NDArray[np.uint8], like: Any, shape: Sequence[int]) -> Any:
        return np.ndarray(shape, like.dtype, memory)

    def result(self, buffer: Any, given: Any) -> Any:
        return buffer

    def write_back(self, buffer: Any, given: Any) -> Any:
        if buffer is not given:
            given[...] = buffer
        return given

    def counts(self, values: Sequence[int], like: object) -> Any:
        return np.array(values, np.int32)

    def is_floating(self, value: Any) -> bool:
        return bool(value.dtype.kind == "f")

    def cast(self, value: Any, dtype: Any) -> Any:
        try:
            dtype = np.dtype(dtype)
        except TypeError:
            problem = f"NumPy has no {dtype}. Use Compression.fp16."
            raise ValueError(explain("compress", problem)) from None
        return value.astype(dtype, copy=False)

    def device_of(self, value: Any) -> str:
        return "cpu"

    def to_device(self, value: Any, device: str) -> Any:
        if device == "cpu" or not isinstance(value, np.ndarray):
            return value
        native = value.astype(value.dtype.newbyteorder("="), copy=False)
        return _frameworks.load("adapter", "cupy").ADAPTER.to_device(native, device)


class ScalarAdapter(NumPyAdapter):
    types: tuple[type, ...] = (int, float, complex, np.number, np.bool_)

    def buffer(self, operation: str, value: Any, written: bool) -> Any:
        if written:
            problem = (
                f"{value!r} cannot change in place. Pass an array{_or_out_of_place(operation)}."
            )
            raise ValueError(explain(operation, problem))
        return super().buffer(operation, np.array(value), written=False)

    def result(self, buffer: Any, given: Any) -> Any:
        return buffer[()] if isinstance(given, np.generic) else buffer.item()

    def is_floating(self, value: Any) -> bool:
        return False  # so that compression, which would save nothing, leaves it alone


def _or_out_of_place(operation: str) -> str:
    return "" if operation == "recv" else f", or call {operation} out of place"
