"""The CUDA module, and the *current* GPU, on which all of this process's collectives run."""

import contextlib
import ctypes
import sys
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hvd import _core
from hvd.exceptions import HorovodInternalError

_library = Path(_core.__file__).with_name("libhvd_cuda.so")
_driver = "libcuda.so.1"
_lock = threading.Lock()

_NOT_BUILT = "hvd was built without its CUDA module. Reinstall it with nvcc on the PATH."


class Buffer(NamedTuple):
    """A C-contiguous array on the current GPU, as the core imports it."""

    owner: object
    address: int
    dtype: str  # by NumPy's name
    item_bytes: int
    shape: Sequence[int]
    stream: int  # the caller's current one, whose work so far comes before the collective


@dataclass
class _State:
    """What holds from one `init` to the next."""

    setting: str = "auto"  # HVD_GPU
    problem: str | None = None  # why the module cannot serve
    current: int | None = None
    previous: int | None = None  # the current GPU before that `init`
    warned_of: set[str] = field(default_factory=set)


_state = _State()


def is_built() -> bool:
    return _library.exists()


def is_present() -> bool:
    """Whether this process can see a GPU. It starts the driver, which fixes those it sees."""
    return _driver_version() is not None and ctypes.CDLL(_driver).cuInit(0) == 0


def probe() -> str | None:
    """Why the module cannot serve this host's GPUs, if it has a driver for any.

    It leaves the driver unstarted, since scripts set CUDA_VISIBLE_DEVICES, or fork, after `init`.
    """
    if (version := _driver_version()) is None:
        return None
    if not is_built():
        return _NOT_BUILT
    try:
        oldest = ctypes.CDLL(str(_library)).hvd_oldest_driver()
    except OSError as error:
        return f"hvd's CUDA module does not load ({error}). Reinstall hvd on this host."
    if version < oldest:
        return (
            f"the driver is for CUDA {version // 1000}, and hvd was built for {oldest // 1000}. "
            f"Reinstall hvd with nvcc {version // 1000}, or update the driver."
        )
    return None


def reset(setting: str, problem: str | None) -> None:
    """Choose the GPU afresh. `problem` is what any rank's `probe` found."""
    global _state
    previous = _state.previous if _state.current is None else _state.current
    _state = _State(setting, problem, previous=previous)


def device_for(index: int) -> int | None:
    """The GPU that works on a tensor that lies on GPU `index`, or None if the host does.

    The first GPU to be asked about becomes the current one.
    """
    if _state.current is None and _may_open():
        try:
            _open(index)
        except RuntimeError as error:
            _state.problem = str(error)
    if _state.current is None:
        note_staging("CUDA tensors", _state.problem or _NOT_BUILT)
    elif _state.current != index:
        _warn_once(
            "copies",
            f"hvd copies a tensor from cuda:{index} to cuda:{_state.current} and back, because "
            "that is where this process's first GPU tensor lay. Keep each rank's tensors on its "
            "own GPU from the start, as with torch.load's map_location.",
        )
    return _state.current


def prepare_to_join(index: object) -> None:
    """Choose the GPU of a rank that may have to add zeros to the others' GPU tensors."""
    if _state.current is not None or not _may_open():
        return
    if not isinstance(index, int) or index < 0:
        index = _state.previous
    if index is None and (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        index = torch.cuda.current_device()
    if isinstance(index, int):
        with contextlib.suppress(RuntimeError):  # the others' tensors may all be on the host
            _open(index)


def note_staging(what: str, why: str) -> None:
    """Warn, the first time, that `what` go through host memory. If NCCL was chosen, refuse."""
    if _state.setting == "nccl":
        raise HorovodInternalError(f"HVD_GPU=nccl cannot serve {what}, because {why}")
    if _state.setting != "off":
        _warn_once("staging", f"hvd moves {what} through host memory, because {why}")


def _driver_version() -> int | None:
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL(_driver).cuDriverGetVersion(ctypes.byref(version))
    return version.value or None


def _may_open() -> bool:
    return _state.setting != "off" and _state.problem is None and is_built()


def _open(index: int) -> None:
    with _lock:
        if _state.current is None:
            _core.set_current_device(str(_library), index)
            _state.current = index


def _warn_once(topic: str, message: str) -> None:
    if topic not in _state.warned_of:
        _state.warned_of.add(topic)
        warnings.warn(message, stacklevel=3)


def _empty_caches() -> None:
    """The core calls this on a helper thread when this rank finds no GPU memory."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        with torch.cuda.device(_state.current):
            torch.cuda.empty_cache()
    if cupy := sys.modules.get("cupy"):
        with cupy.cuda.Device(_state.current):
            cupy.get_default_memory_pool().free_all_blocks()


_core.empty_caches_with(_empty_caches)
