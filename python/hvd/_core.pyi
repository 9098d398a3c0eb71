"""The native core.

`inputs` and `outputs` are lists of buffers, as `ArrayKind.exported` returns them.
In their place, a string says why this rank cannot do its part; the request then fails on all ranks.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from hvd._common import Settings

_T = TypeVar("_T")

__version__: str

class GpuMemory:
    def move_to(self, buffer: object, /) -> None:
        """Copy into `buffer` and then free this, both in the order of the buffer's stream."""

class Request:
    def done(self) -> bool: ...
    def wait(self) -> None:
        """Wait without the GIL, and raise the request's failure."""
    def take_gathered(self) -> list[tuple[npt.NDArray[np.uint8] | GpuMemory, int]]:
        """The memory and the row count of each result of an allgather or alltoall, once."""
    @property
    def received_splits(self) -> list[int]: ...

class Engine:
    """One process set's requests. `blocking` promises that `wait` follows at once."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def data_bytes_sent(self) -> int:
        """What the ring, tree and pairwise algorithms have handed to MPI."""
    @property
    def butterfly_traffic(self) -> tuple[int, int]:
        """The messages and bytes sent in matching rounds and recursive doubling."""
    def own_rows(self, rows: int, /) -> int:
        """How many of `rows` a reducescatter gives to this rank."""
    def allreduce(
        self,
        inputs: object,
        outputs: object,
        name: str | None,
        op: int,
        prescale: float,
        postscale: float,
        grouped: bool,
        blocking: bool,
        /,
    ) -> Request: ...
    def reducescatter(
        self,
        inputs: object,
        outputs: object,
        name: str | None,
        op: int,
        prescale: float,
        postscale: float,
        grouped: bool,
        blocking: bool,
        /,
    ) -> Request: ...
    def allgather(
        self,
        inputs: object,
        name: str | None,
        joinable: bool,
        grouped: bool,
        blocking: bool,
        /,
    ) -> Request: ...
    def broadcast(
        self,
        inputs: object,
        outputs: object,
        name: str | None,
        root: int,
        blocking: bool,
        /,
    ) -> Request: ...
    def alltoall(
        self, inputs: object, name: str | None, splits: list[int], blocking: bool, /
    ) -> Request: ...
    def barrier(self) -> None: ...
    def join(self) -> int: ...

class _Started:
    def done(self) -> bool: ...
    def result(self) -> Any: ...

class _Shortcut:
    """The collectives on one contiguous, numeric tensor in host memory. None for any other."""

    def admit(
        self,
        tensor_type: type,
        kind: object,
        hold: Callable[[Any], object] | None,
        note_write: Callable[[Any], None] | None,
        /,
    ) -> None:
        """Take tensors of exactly this type, whose ArrayKind makes the results.

        `hold` returns what keeps a tensor's memory alive, if it does not itself, or None to turn
        the tensor down. `note_write` is called on one that has been changed in place.
        """
    def allreduce(
        self,
        tensor: _T,
        name: str | None,
        op: int,
        prescale: float,
        postscale: float,
        process_set: object,
        /,
    ) -> _T | None: ...
    def allreduce_(
        self,
        tensor: _T,
        name: str | None,
        op: int,
        prescale: float,
        postscale: float,
        process_set: object,
        /,
    ) -> _T | None: ...
    def allreduce_async(
        self,
        tensor: object,
        name: str | None,
        op: int,
        prescale: float,
        postscale: float,
        process_set: object,
        /,
    ) -> _Started | None: ...
    def allreduce_async_(
        self,
        tensor: object,
        name: str | None,
        op: int,
        prescale: float,
        postscale: float,
        process_set: object,
        /,
    ) -> _Started | None: ...
    def reducescatter(
        self,
        tensor: _T,
        name: str | None,
        op: int,
        prescale: float,
        postscale: float,
        process_set: object,
        /,
    ) -> _T | None: ...
    def broadcast(
        self, tensor: _T, root: int, name: str | None, process_set: object, /
    ) -> _T | None: ...
    def broadcast_(
        self, tensor: _T, root: int, name: str | None, process_set: object, /
    ) -> _T | None: ...
    def allgather(self, tensor: _T, name: str | None, process_set: object, /) -> _T | None: ...
    def alltoall(self, tensor: _T, name: str | None, process_set: object, /) -> _T | None: ...

shortcut: _Shortcut

class SharedMemory:
    def __init__(self, descriptor: int, size: int, /) -> None: ...

class World:
    def __init__(self, comm: int, rank: int, size: int, settings: Settings, /) -> None: ...
    def add_engine(
        self,
        serial: int,
        members: Sequence[int],
        hosts: Sequence[int],
        memory: SharedMemory | None,
        /,
    ) -> Engine: ...
    def remove_engine(self, engine: Engine, /) -> None: ...
    def stop(self) -> None: ...
    def leave(self) -> None: ...
    def ended_cleanly(self) -> bool:
        """Once all have left: whether every message was received."""
    def all_have_left(self) -> bool:
        """Whether every rank has said goodbye."""
    def warn(self, message: str, /) -> None: ...
    def start_timeline(self, path: bytes, marks_rounds: bool, /) -> None: ...
    def stop_timeline(self) -> None: ...

class _TensorFlow:
    def register_kernels(self, library: str, /) -> None: ...
    def watch_interrupts(self) -> None:
        """Have Ctrl-C fail the kernels that are waiting."""
    def publish_world(
        self,
        rank: int,
        local_rank: int,
        local_size: int,
        sizes_and_engines: dict[int, tuple[int, Engine | None]],
        /,
    ) -> None: ...
    def withdraw_world(self) -> None: ...

tensorflow: _TensorFlow

def check_adasum(members: Sequence[int], rank: int, is_global: bool, /) -> None: ...
def shared_bytes_per_rank(size: int, segment_bytes: int, /) -> int: ...
def bind_mpi(
    extension: str, world: int, byte: int, any_source: int, highest_tag: int, thread_safe: bool
) -> None: ...
def end_mpi_at_exit(finalize: bool, alone: bool) -> None: ...
def is_forked_child() -> bool: ...
def await_departures() -> None: ...
def abort_after(grace: float, status: int, /) -> None: ...
def set_current_device(library: str, index: int, /) -> None: ...
def vector_paths() -> list[str]:
    """Those that this CPU runs, best first."""

def use_vector_path(name: str, /) -> None: ...
