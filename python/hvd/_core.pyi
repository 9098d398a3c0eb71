"""The native core."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from hvd._common import Settings

__version__: str
MOST_PROCESS_SETS: int  # that a rank may belong to

class Work:
    """A submitted request. It keeps its tensors alive, and runs to its end even if dropped."""

    def done(self) -> bool: ...
    def wait(self) -> Any:
        """Wait without the GIL, and return the results or raise the failure.

        There is a result for each input. An alltoall adds its received splits, and a join the last
        rank to join. From `submit_one` there is only the one result, in no list.
        """
    def then(self, callback: Callable[[Work], object], /) -> None:
        """Have `callback(self)` called once this is done, on a thread for such calls.

        Where no core is spare, it still lingers until a rank waits, calls `done` or goes idle.
        """

_Tensors = TypeVar("_Tensors", contravariant=True)
_Result = TypeVar("_Result", covariant=True)

class _Submit(Protocol[_Tensors, _Result]):
    def __call__(
        self,
        kind: str,
        inputs: _Tensors,
        outputs: _Tensors | None = None,
        name: str | None = None,
        op: int | None = 1,  # Sum; None is Average
        prescale: float = 1.0,
        postscale: float = 1.0,
        *,
        root: int = 0,
        splits: list[int] | None = None,
        grouped: bool = False,
        joinable: bool = False,
        summons: bool = False,
        exclusive: bool = False,
        error: tuple[str, str] | None = None,
        flat: bool = False,
        ordered: bool = False,
        in_parts: bool = False,
    ) -> _Result:
        """Submit the collective `kind`, such as "allreduce", on tensors that have an Adapter.

        `outputs` is None for new tensors, or `inputs` itself for an allreduce or a broadcast in
        place. `grouped` tensors must share a device. A `joinable` allgather takes no rows from
        ranks that have joined. The other members can learn of a named allreduce that is a
        `summons` before they submit it. `exclusive` tensors in place are distinct and hold their
        own values, and nothing else has or will get their memory, so they are checked less.
        No other rank may wait for them before this one makes a call.

        `flat` tensors count as 1-D. An `ordered` barrier is numbered with the other unnamed calls.
        An "alltoall" or a "scatter" may have its input `in_parts`: one for each rank, with the rows
        that go there, and apart from the output. Off the root, ignore what a "reduce" or a "gather"
        returns. A "message" is for a pair: its `root` passes no outputs, and the other receives in
        place.

        `error` is a class's name and a text: why this rank cannot do its part. The request then
        fails on all ranks, with a RankError.
        """

class Engine:
    """One process set's requests."""

    submit: _Submit[list[Any], Work]
    run: _Submit[list[Any], list[Any]]  # `submit(...).wait()`, without waking the progress thread
    # The same for one tensor and its one result, neither in a list.
    submit_one: _Submit[Any, Work]
    run_one: _Submit[Any, Any]
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def global_rank(self) -> int: ...
    def set_timeout(self, seconds: float, /) -> None:
        """A request that has waited this long raises StallError, and closes the set or the pair."""
    def pair_with(self, peer: int, /) -> Engine:
        """That of the messages between this rank and another member, by its global rank."""
    def is_offered(self, name: str, /) -> bool:
        """In a pair: whether the peer has submitted the next message. Raises once that is gone."""
    def summonses_from(self, ranks: list[int], /) -> list[str]:
        """The pending ones that any of these global ranks has issued, as "allreduce.NAME"."""
    @property
    def counters(self) -> dict[str, int]:
        """What this rank has done so far, which shows the path that a call took.

        data_bytes: sent by the ring, tree and pairwise algorithms.
        round_messages, round_bytes: sent in matching rounds and recursive doubling.
        direct_transfers: collectives that copied straight between neighbours' tensors.
        inline_requests: finished within their round.
        plain_tensors: read without their adapter, in any process set.
        """

class Transport: ...

class TcpTransport(Transport):
    def __init__(
        self,
        rank: int,
        listener: int,
        lines: Sequence[tuple[str, int, bytes, bytes]],
        silence_seconds: float,
        /,
    ) -> None:
        """See csrc/transport/tcp/switchboard.h. It keeps a copy of the descriptor."""
    def send(self, peer: int, message: bytes, /) -> None:
        """This and `receive` wait, and serve the bootstrap."""
    def receive(self, peer: int, /) -> bytes: ...
    def close(self) -> None: ...

def single_transport() -> Transport: ...

class _Mpi:
    def bind(
        self,
        extension: str,
        world: int,
        byte: int,
        any_source: int,
        highest_tag: int,
        thread_safe: bool,
    ) -> None: ...
    def transport(self, comm: int, rank: int, size: int, /) -> Transport: ...
    def finalize_at_exit(self) -> None:
        """Call this before `guard_exit`, whose handler then runs first."""

mpi: _Mpi

class SharedMemory:
    def __init__(self, descriptor: int, size: int, /) -> None: ...

class NcclPlaces:
    def __init__(self, chosen: str, bundled: Sequence[str], /) -> None: ...
    def version(self) -> int:
        """Load the library. Raises HorovodInternalError if none is found that will do."""

class World:
    def __init__(
        self,
        transport: Transport,
        settings: Settings,
        spare_cores: int,
        hosts: Sequence[int],
        host_name: str,
        nccl: NcclPlaces | None,
        /,
    ) -> None: ...
    @property
    def context_ids(self) -> int:
        """How many the transport has channels for."""
    def add_engine(
        self,
        context_id: int,
        members: Sequence[int],
        hosts: Sequence[int],
        memory: SharedMemory | None,
        /,
    ) -> Engine: ...
    def remove_engine(self, engine: Engine, /) -> None:
        """The other members need not have finished with theirs."""
    def attend(self) -> None:
        """Take part in the rounds of sets in which this rank has nothing pending."""
    def stop(self) -> None: ...
    def leave(self) -> None: ...
    def ended_cleanly(self) -> bool:
        """Once all have left: whether every message was received."""
    def all_have_left(self) -> bool:
        """Whether every rank has left."""
    def release(self) -> None:
        """Its transport has done with it, so the exit need not wait for its ranks."""
    def transport_failure(self) -> str | None:
        """Why this rank can tell the others nothing more, not even that it has left."""
    def warn(self, message: str, /) -> None: ...
    def answer(self, stacks: bytes, /) -> None:
        """Answer any question behind a stall report. From now on, answers include `stacks`."""
    def start_timeline(self, path: bytes, marks_rounds: bool, all_ranks: bool, /) -> None: ...
    def stop_timeline(self) -> None:
        """Rank 0 still takes in other ranks' events, until `close_timeline`."""
    def close_timeline(self) -> None: ...
    def parcel_balance(self) -> int:
        """Summed over all ranks, this is how many parcels of events rank 0 has yet to get."""
    def ledger(self) -> bytes:
        """This rank's counters, for `summarize`."""
    def reset_ledger(self) -> None: ...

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

def summarize(ledgers: Sequence[bytes], /) -> dict[str, Any]:
    """The fields of a `Report`."""

def begin_spans_with(begin: Callable[[str], Callable[[], object]] | None, /) -> None:
    """Have each call, start and wait run `begin(name)` before it, and what that returns after."""

def while_waiting(callback: Callable[[list[int]], object], /) -> None:
    """Have waits call this, with the global ranks that they are known to wait for.

    They do so at once if their set has a summons, and otherwise 20 times a second.
    """

def await_callbacks(seconds: float, /) -> None:
    """Wait so long at most for those of `Work.then` that are due."""

def hook_before_accumulation(tap: object, /) -> Callable[[Any], None]: ...
def hook_after_accumulation(tap: object, /) -> Callable[[Any], None]: ...
def intercept_grad(attribute: object, taps: dict[int, Any], /) -> None: ...
def raw_grad(tensor: object, /) -> Any:
    """`.grad` as autograd has it. The attribute itself may wait for a reduction."""

def set_raw_grad(tensor: object, value: object, /) -> None: ...
def check_adasum(
    members: Sequence[int], rank: int, is_global: bool, adasum_hosts: int, /
) -> None: ...
def shared_bytes_per_rank(size: int, segment_bytes: int, /) -> int: ...
def find_adapters_with(lookup: Callable[[str, object], object], /) -> None:
    """`lookup(operation, tensor)` returns an Adapter or raises. It is asked once for each class."""

def guard_exit(job: Transport | None, /) -> None:
    """At exit, abort `job` if the status is not zero, and otherwise await its departures."""

def await_departures_as_python_ends() -> None: ...
def is_forked_child() -> bool: ...
def await_departures() -> None: ...
def abort_after(grace: float, status: int, /) -> None: ...
def set_current_device(library: str, index: int, /) -> None:
    """Raises RuntimeError if that GPU cannot run the library's kernels."""

def empty_caches_with(callback: Callable[[], None], /) -> None:
    """Have it called, on another thread, when the core finds no room on the GPU."""

def vector_paths() -> list[str]:
    """Those that this CPU runs, best first."""

def use_vector_path(name: str, /) -> None: ...
