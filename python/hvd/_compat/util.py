"""`horovod.common.util`: small helpers that need no `init`. `verbose` has nothing to add."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from typing import Any

from hvd import _runtime


def has_front_end(framework: str) -> bool:
    """Whether hvd stands in for Horovod's extension of this name."""
    return framework in ("torch", "tensorflow")


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether a framework, such as "torch", is both supported and installed."""
    return has_front_end(ext_base_name) and importlib.util.find_spec(ext_base_name) is not None


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether a framework is available, and hvd has GPU kernels."""
    return extension_available(ext_base_name) and _runtime.cuda_built()


def mpi_built(verbose: bool = False) -> bool:
    """As `horovod.torch.mpi_built`."""
    return _runtime.mpi_built()


def gloo_built(verbose: bool = False) -> bool:
    """As `horovod.torch.gloo_built`."""
    return _runtime.gloo_built()


def nccl_built(verbose: bool = False) -> int:
    """As `horovod.torch.nccl_built`."""
    return _runtime.nccl_built()


def ddl_built(verbose: bool = False) -> bool:
    """As `horovod.torch.ddl_built`."""
    return _runtime.ddl_built()


def ccl_built(verbose: bool = False) -> bool:
    """As `horovod.torch.ccl_built`."""
    return _runtime.ccl_built()


@contextlib.contextmanager
def env(**kwargs: str | None) -> Iterator[None]:
    """Set environment variables for the length of a `with` block. None leaves one alone."""
    wanted = {name: value for name, value in kwargs.items() if value is not None}
    before = {name: os.environ.get(name) for name in wanted}
    try:
        os.environ.update(wanted)
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def num_rank_is_power_2(num_rank: int) -> bool:
    """Whether `num_rank` is 1, 2, 4, and so on."""
    return num_rank > 0 and num_rank & (num_rank - 1) == 0


def is_iterable(x: Any) -> bool:
    """Whether `iter(x)` works."""
    try:
        iter(x)
    except TypeError:
        return False
    return True


def is_version_greater_equal_than(ver: str, target: str) -> bool:
    """Whether `ver` is at least `target`, which is major.minor.patch, in pip's order."""
    if not (isinstance(ver, str) and isinstance(target, str) and target.count(".") == 2):
        raise ValueError(
            f"is_version_greater_equal_than: got {ver!r} and {target!r}. "
            "Pass two strings, the second like '2.1.0'."
        )
    from packaging.version import Version

    return Version(ver) >= Version(target)
