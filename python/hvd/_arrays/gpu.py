"""The CUDA module, and the *current* GPU, on which all of this process's collectives run."""

import sys
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hvd import _core

_library = Path(_core.__file__).with_name("libhvd_cuda.so")
_lock = threading.Lock()
_current: int | None = None
_warned = False

enabled = True  # `init` sets it from HVD_GPU


class Buffer(NamedTuple):
    """A C-contiguous array on the current GPU, as the core imports it."""

    owner: object
    address: int
    dtype: str  # by NumPy's name
    item_bytes: int
    shape: Sequence[int]
    stream: int  # the caller's current one, whose work so far comes before the collective


def is_built() -> bool:
    return _library.exists()


def device_for(index: int) -> int | None:
    """The GPU that works on a tensor that lies on GPU `index`, or None if the host does.

    The first GPU to be asked about becomes the current one.
    """
    if problem := _why_not():
        note_staging("CUDA tensors", problem)
        return None
    return _open(index) if _current is None else _current


def prepare_to_join(index: object) -> None:
    """Choose the GPU of a rank that may have to add zeros to the others' GPU tensors."""
    if _current is not None or _why_not():
        return
    torch = sys.modules.get("torch")
    if isinstance(index, int) and index >= 0:
        _open(index)
    elif torch is not None and torch.cuda.is_initialized():
        _open(torch.cuda.current_device())


def note_staging(what: str, why: str) -> None:
    """Warn, the first time, that `what` go through host memory."""
    global _warned
    if not _warned:
        _warned = True
        if enabled:
            warnings.warn(f"hvd moves {what} through host memory, because {why}", stacklevel=2)


def _why_not() -> str | None:
    if not enabled:
        return "HVD_GPU is off."
    if _current is None and not is_built():
        return "it was built without its CUDA module. Reinstall it with nvcc on the PATH."
    return None


def _open(index: int) -> int:
    global _current
    with _lock:
        if _current is None:
            _core.set_current_device(str(_library), index)
            _current = index
        return _current
