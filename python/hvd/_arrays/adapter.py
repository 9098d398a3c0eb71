"""What the collectives need to know about the arrays of a library."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt


class Adapter(Protocol):
    """Translates between a library's arrays and the *buffers* that the core reads and writes.

    A buffer is a C-contiguous array of that library, in host memory or on the current GPU.
    """

    types: tuple[type, ...]  # the classes that it takes, with their subclasses
    # Exactly those whose instances the core reads by itself, through NumPy's interface or DLPack's
    # C exchange table, if they are contiguous, numeric and in host memory. For these, `hold` and
    # `note_writes` replace `buffer`, `exported`, `result` and `write_back`.
    plain_types: tuple[type, ...]

    def hold(self, value: Any, size: int) -> object:
        """What keeps a plain tensor's `size` bytes alive; or None, to have it go by `buffer`."""

    def still_holds(self, owner: Any, address: int) -> bool:
        """Whether what `hold` returned has not since traded that memory for other."""

    def note_writes(self, values: Sequence[Any], /) -> None:
        """These plain tensors have been changed in place."""

    def buffer(self, operation: str, value: Any, written: bool) -> Any:
        """`value` as a buffer, copied only if it must be. `written` if a result goes back in."""

    def exported(self, buffer: Any) -> object:
        """The buffer in a form that the core imports."""

    def empty(self, like: Any, shape: Sequence[int] | None = None) -> Any:
        """A new buffer with the dtype, and by default the shape, of the buffer `like`."""

    def adopt(self, memory: npt.NDArray[np.uint8], like: Any, shape: Sequence[int]) -> Any:
        """Host memory that the core allocated, as a buffer with the dtype of the buffer `like`."""

    def result(self, buffer: Any, given: Any) -> Any:
        """The buffer as the kind of thing that the caller gave."""

    def write_back(self, buffer: Any, given: Any) -> Any:
        """Finish an in-place call on `given`, whose buffer now holds the result, and return it."""

    def counts(self, values: Sequence[int], like: object) -> Any:
        """An int32 vector, on the device of `like` if that has one."""

    def is_floating(self, value: Any) -> bool: ...

    def cast(self, value: Any, dtype: Any) -> Any:
        """`value` in another dtype, given as the library's own object or by name."""

    def device_of(self, value: Any) -> str:
        """Where `value` lies, by torch's name, such as "cpu" or "cuda:0"."""

    def to_device(self, value: Any, device: str) -> Any:
        """`value` on `device`, where plain "cuda" is any GPU. It may come as another kind."""
