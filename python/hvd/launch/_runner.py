"""The helpers under `horovod.runner` that other libraries call."""

import contextlib
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

from hvd._common import launchers
from hvd.launch._mpi import Family, installation

_Env = Mapping[str, str] | None


def get_env_rank_and_size() -> tuple[int, int]:
    """The rank and size that a launcher announced, or (0, 1). Needs no `init`."""
    return launchers.rank_and_size(launchers.GLOO, launchers.OPEN_MPI, launchers.HYDRA) or (0, 1)


def in_thread(
    target: Callable[..., object],
    args: tuple[Any, ...] = (),
    name: str | None = None,
    daemon: bool = True,
    silent: bool = False,
) -> threading.Thread:
    """Start and return a thread that calls `target(*args)`. If `silent`, drop what it raises."""
    if not isinstance(args, tuple):
        raise ValueError(f"in_thread: args is {args!r}. Pass a tuple, such as (x,).")

    def call() -> None:
        with contextlib.suppress(Exception) if silent else contextlib.nullcontext():
            target(*args)

    thread = threading.Thread(target=call, name=name, daemon=daemon)
    thread.start()
    return thread


def mpi_available(env: _Env = None) -> bool:
    """Whether there is an MPI library with its launcher, in the environment `env` or in ours."""
    return _flavour(env) is not None


def is_open_mpi(env: _Env = None) -> bool:
    """Whether jobs would run on Open MPI."""
    return _flavour(env) is Family.OPEN_MPI


def is_mpich(env: _Env = None) -> bool:
    """Whether jobs would run on MPICH."""
    return _flavour(env) is Family.MPICH


def is_intel_mpi(env: _Env = None) -> bool:
    """Whether jobs would run on Intel MPI."""
    return _flavour(env) is Family.INTEL


def is_spectrum_mpi(env: _Env = None) -> bool:
    """Whether jobs would run on IBM's Spectrum MPI."""
    return _flavour(env) == "Spectrum"


def _flavour(env: _Env) -> Family | str | None:
    try:
        mpi = installation.find(sys.executable, env)
    except RuntimeError:
        return None
    return "Spectrum" if "Spectrum" in mpi.banner else mpi.library.family
