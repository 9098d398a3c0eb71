"""The group that torch calls. Its methods only sort their tensors into the written and the read."""

# mypy: disable-error-code="override, assignment"

import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hvd import _core
from hvd._c10d import functional, movement, reductions
from hvd._c10d.call import Members
from hvd._c10d.collectives import Collectives
from hvd._c10d.messages import Messages
from hvd._c10d.options import listed, options
from hvd._c10d.pending import Pending
from hvd._c10d.timeouts import Timeouts
from hvd._c10d.untraced import untraced
from hvd._c10d.work import Work

# A receive that nobody answers must not hold up the end, and one under way should have its message.
_LAST_RECEIVES = timedelta(seconds=1)


@untraced
class ProcessGroup(dist.ProcessGroup):
    """`ranks` are the members' in the engine's World. `close(aborted)` is called once."""

    # torch asks these of what `_get_backend` returns.
    supports_splitting = supports_coalescing = supports_time_estimate = False

    def __init__(
        self,
        engine: _core.Engine,
        ranks: Sequence[int],
        timeout: timedelta,
        close: Callable[[bool], object],
    ) -> None:
        super().__init__(engine.rank, engine.size)  # type: ignore[call-arg]
        members = Members(engine.rank, engine.size, tuple(ranks))
        self._rank = engine.rank
        self._pending = Pending()
        self._timeouts = Timeouts(engine, timeout)
        self._collectives = Collectives(engine, members, self._pending, self._timeouts)
        self._start = self._collectives.start
        self._messages = Messages(engine, members, self._pending, self._timeouts)
        self._close: Callable[[bool], object] | None = close
        self._name = self._description = ""
        # DDP's Join leaves one to C++ until backward, and that keeps only a work's C++ half alive.
        self._scalar_sums: deque[Work] = deque(maxlen=64)
        functional.serve(ProcessGroup)

    def allreduce(self, tensors: Any, *how: Any, **named: Any) -> Work:
        tensors = listed(tensors)
        work = self._start(reductions.all_reduce, tensors, [], options(how, named, "op"))
        if work.on_settled is not None and _is_bare_scalar(tensors):
            self._scalar_sums.append(work)
        return work

    def reduce(self, tensors: Any, *how: Any, **named: Any) -> Work:
        opts = options(how, named, "root", "op")
        if opts.rootRank == self._rank:
            return self._start(reductions.reduce, listed(tensors), [], opts)
        return self._start(reductions.reduce, [], listed(tensors), opts)

    def reduce_scatter(self, outputs: Any, inputs: Any, *how: Any, **named: Any) -> Work:
        opts = options(how, named, "op")
        return self._start(reductions.reduce_scatter, listed(outputs), listed(inputs), opts)

    def reduce_scatter_single(self, outputs: Any, inputs: Any, *how: Any, **named: Any) -> Work:
        opts = options(how, named, "op")
        return self._start(reductions.reduce_scatter_tensor, listed(outputs), listed(inputs), opts)

    def broadcast(self, tensors: Any, *how: Any, **named: Any) -> Work:
        opts = options(how, named, "root")
        if opts.rootRank == self._rank:
            return self._start(movement.broadcast, [], listed(tensors), opts)
        return self._start(movement.broadcast, listed(tensors), [], opts)

    def allgather(self, outputs: Any, inputs: Any, *how: Any, **named: Any) -> Work:
        opts = options(how, named)
        return self._start(movement.all_gather, listed(outputs), listed(inputs), opts)

    def allgather_coalesced(self, outputs: Any, inputs: Any, *how: Any, **named: Any) -> Work:
        opts = options(how, named)
        return self._start(movement.all_gather_coalesced, listed(outputs), listed(inputs), opts)

    def all_gather_single(self, outputs: Any, inputs: Any, *how: Any, **named: Any) -> Work:
        opts = options(how, named)
        return self._start(movement.all_gather_into_tensor, listed(outputs), listed(inputs), opts)

    def gather(self, outputs: Any, inputs: Any, *how: Any, **named: Any) -> Work:
        opts = options(how, named, "root")
        return self._start(movement.gather, listed(outputs), listed(inputs), opts)

    def gather_single(self, output: Tensor, source: Tensor, *how: Any, **named: Any) -> Work:
        opts = options(how, named, "root")
        outputs = [output] if opts.rootRank == self._rank else []
        return self._start(movement.gather_into_tensor, outputs, [source], opts)

    def scatter(self, outputs: Any, inputs: Any, *how: Any, **named: Any) -> Work:
        opts = options(how, named, "root")
        return self._start(movement.scatter, listed(outputs), listed(inputs), opts)

    def alltoall(self, outputs: Any, inputs: Any, *how: Any, **named: Any) -> Work:
        opts = options(how, named)
        return self._start(movement.all_to_all, listed(outputs), listed(inputs), opts)

    def all_to_all_single(
        self,
        output: Tensor,
        source: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        *how: Any,
        **named: Any,
    ) -> Work:
        plan = movement.with_splits(output_splits, input_splits)
        return self._start(plan, [output], [source], options(how, named))

    # The coalesced forms, and the names from before torch 2.13.
    allreduce_coalesced = allreduce
    all_gather_single_coalesced = all_gather_single
    allgather_into_tensor_coalesced = _allgather_base = all_gather_single
    reduce_scatter_single_coalesced = reduce_scatter_single
    reduce_scatter_tensor_coalesced = _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single

    def barrier(self, *how: Any, **named: Any) -> Work:
        return self._collectives.barrier(options(how, named))

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Every barrier names all the ranks that it lacks."""
        self.barrier(timeout=timeout).wait()

    def send(self, tensors: list[Tensor], dstRank: int, tag: int = 0) -> Work:
        return self._messages.send(tensors, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int = 0) -> Work:
        return self._messages.receive(tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        return self._messages.receive(tensors, None, tag)

    def _start_coalescing(self, device: torch.device) -> None:
        """The engine fuses by itself, so calls start at once, and are only noted."""
        self._pending.batch = []

    def _end_coalescing(self, device: torch.device) -> Work:
        batch, self._pending.batch = self._pending.batch or [], None
        return Work.of_all("coalesced calls", batch)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeouts.set_default(timeout)

    _set_default_timeout = set_timeout

    def shutdown(self) -> None:
        if self._close is None:
            return
        # In a `finally`, the others may never answer, and a wait would hide the exception.
        failure = sys.exc_info()[1]
        if failure is None or (isinstance(failure, SystemExit) and not failure.code):
            self._wait_for_pending_works()
        with suppress(RuntimeError):
            Work.of_all("shutdown", list(self._pending.uses.copy())).wait(_LAST_RECEIVES)
        self._end(aborted=False)

    def abort(self) -> None:
        self._end(aborted=True)

    def _wait_for_pending_works(self) -> None:
        for work in self._pending.of_kind("collective") + self._pending.of_kind("send"):
            work.settle()

    def _end(self, aborted: bool) -> None:
        close, self._close = self._close, None
        if close is not None:
            close(aborted)

    # torch's own forms of the rest look for a C++ back end within the group.
    def getBackendName(self) -> str:
        return "hvd"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self


def _is_bare_scalar(tensors: list[Tensor]) -> bool:
    """Whether keeping them keeps no graph and no larger tensor."""
    if len(tensors) != 1 or tensors[0].numel() != 1:
        return False
    return not tensors[0].requires_grad and tensors[0]._base is None
