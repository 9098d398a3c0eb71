"""A pickled tensor names the GPU of the rank that wrote it. The rank that reads it has its own."""

import io
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import cloudpickle
import torch

from hvd import _collectives

T = TypeVar("T")


def first_gpu(values: Iterable[object]) -> torch.device | None:
    """Among devices and tensors. Other values are passed over."""
    devices = (value.device if isinstance(value, torch.Tensor) else value for value in values)
    return next((d for d in devices if isinstance(d, torch.device) and d.type == "cuda"), None)


def onto(gpu: torch.device | None) -> Callable[[Any, str], Any]:
    """A `map_location` that puts what was on any GPU on this one, or else on the current one."""

    def place(storage: Any, location: str) -> Any:
        if not (location.startswith("cuda") and torch.cuda.is_available()):
            return storage
        with torch.cuda.device(gpu):  # `cuda` takes no device, and takes index 0 for the current
            return storage.cuda()

    return place


def broadcast_onto(
    gpu: torch.device | None, value: T, root_rank: int, name: str | None = None
) -> T:
    """`broadcast_object`, with the root's GPU tensors put `onto` this rank's GPU."""
    received: Any = _collectives.broadcast_object(own := _Saved(value), root_rank, name)
    return value if received is own else torch.load(received, onto(gpu), weights_only=False)


class _Saved:
    """It arrives as a file. It is saved within the broadcast, so a failure reaches all ranks."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        torch.save(self._value, file := io.BytesIO(), cloudpickle, cloudpickle.DEFAULT_PROTOCOL)
        return io.BytesIO, (file.getvalue(),)
