"""Makes the name "hvd" known to torch.distributed. `import torch` runs this, in every program.

So it lies outside `hvd`, and imports none of that until a group is made. It even puts off
`register_backend` until the name is asked for, since torch treats a "cpu:gloo" group differently
once any back end is registered.
"""

import contextlib
import functools
from typing import Any

NAME = "hvd"
_OLDEST_TORCH = "2.7"  # the first to end a Python group, and to keep its work alive


def autoload() -> None:
    """The entry point. An exception would break `import torch`."""
    with contextlib.suppress(Exception):
        offer()


@functools.cache
def offer() -> None:
    import torch.distributed

    dist: Any = torch.distributed
    dist.register_rendezvous_handler(NAME, _rendezvous)
    dist.Backend.HVD = _RegisterWhenRead()
    dist.is_hvd_available = _is_available  # `is_backend_available` looks for this name


def check_torch() -> None:
    import torch

    if not _is_available():
        raise RuntimeError(
            f'init_process_group: the back end "{NAME}" needs torch {_OLDEST_TORCH} or later, and '
            f"this is {torch.__version__}. Upgrade torch, or use hvd.torch, which serves this one."
        )


class _RegisterWhenRead:
    """`Backend.HVD`, which torch reads to parse the name, wherever a program gives it."""

    def __get__(self, _: object, backend: Any) -> str:
        del backend.HVD  # torch puts the plain name in its place
        backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
        return NAME


def _is_available() -> bool:
    import torch

    # torch's own comparison puts 2.7.0a0, which NVIDIA's containers ship, before 2.7.
    def release(version: str) -> list[int]:
        return [int(number) for number in version.split(".")[:2]]

    return release(torch.__version__) >= release(_OLDEST_TORCH)


def _create(options: Any, _: object) -> Any:
    check_torch()
    from hvd._c10d import create_group

    return create_group(options)


def _rendezvous(url: str, **options: Any) -> Any:
    check_torch()
    from hvd._c10d import rendezvous

    return rendezvous(url, **options)
