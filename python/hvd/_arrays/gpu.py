"""The CUDA module, and the *home* GPU, on which it runs all of this process's collectives."""

import sys
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hvd import _core

_library = Path(_core.__file__).with_name("libhvd_cuda.so")
_lock = threading.Lock()
_home: int | None = None
_warned = False

enabled = True  # `init` sets it from HVD_GPU

# Whether any tensor outside host memory has been seen. Until then, no call need look for one.
in_use = False


class Buffer(NamedTuple):
    """A C-contiguous array on the home GPU, as the core imports it."""

    owner: object
    address: int
    dtype: str  # by NumPy's name
    item_bytes: int
    shape: Sequence[int]
    stream: int  # the caller's current one, whose work so far comes before the collective


def is_built() -> bool:
    return _library.exists()


def home_for(index: int) -> int | None:
    """The GPU that works on a tensor that lies on GPU `index`, or None if the host does.

    The first GPU to be asked about becomes the home.
    """
    global in_use
    in_use = True
    if problem := _obstacle():
        note_staging("CUDA tensors", problem)
        return None
    return _open(index) if _home is None else _home


def prepare_to_join(index: object) -> None:
    """Give a home to a rank that may have to add zeros to the others' GPU tensors."""
    if _home is not None or _obstacle():
        return
    torch = sys.modules.get("torch")
    if isinstance(index, int) and index >= 0:
        _open(index)
    elif torch is not None and torch.cuda.is_initialized():
        _open(torch.cuda.current_device())


def note_staging(what: str, why: str) -> None:
    """Warn, the first time, that `what` go through host memory."""
    global in_use, _warned
    in_use = True
    if not _warned:
        _warned = True
        if enabled:
            warnings.warn(f"hvd moves {what} through host memory, because {why}", stacklevel=2)


def _obstacle() -> str | None:
    if not enabled:
        return "HVD_GPU is off."
    if _home is None and not is_built():
        return "it was built without its CUDA module. Reinstall it with nvcc on the PATH."
    return None


def _open(index: int) -> int:
    global _home
    with _lock:
        if _home is None:
            _core.open_home_device(str(_library), index)
            _home = index
        return _home
