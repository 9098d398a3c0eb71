"""Reduces the gradients of parameters that share a route, so that `.grad` only ever shows results.

Backward sends each bucket as it completes it, and never waits. Whatever then needs the gradients
has them settled.
"""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.autograd import Variable

from hvd import _runtime
from hvd._common import ops
from hvd._core import raw_grad, set_raw_grad
from hvd.torch import _patches
from hvd.torch._optimizer.agreement import (
    ANSWERING,
    IN_BACKWARD,
    JOINING,
    READING,
    STEPPING,
)
from hvd.torch._optimizer.options import Options
from hvd.torch._optimizer.rounds import Rounds
from hvd.torch._optimizer.sums import SteppedSums
from hvd.torch._optimizer.taps import Tap
from hvd.torch._patches import in_backward
from hvd.torch._sharding import Route


class Reducer(Rounds):
    """A `Listener`. Without a `route` it is dormant, and the first read wakes its optimizer."""

    __slots__ = (
        *("passes", "announced", "arrived", "bucket_of", "missing"),
        *("reduced", "guarded", "awaits_pass", "notes_streams"),
    )
    reads_locally = False  # while hvd's own loops weigh the passes that are not yet sent

    def __init__(
        self, taps: Sequence[Tap], names: Sequence[str], options: Options, route: Route | None
    ) -> None:
        super().__init__(taps, names, options, options.reduction(*route or (options.process_set,)))
        self.route, self._world = route, route and _runtime.current_world()
        self._threads = {threading.get_ident()}  # the only ones that may touch the gradients
        self.notes_streams = False
        self._streams: set[torch.cuda.Stream] = set()  # on which autograd has written gradients
        for index, tap in enumerate(taps):
            tap.attach(self, index)

    @property
    def is_current(self) -> bool:
        return self._world is not None and self._world is _runtime.current_world()

    @property
    def has_started(self) -> bool:
        """Whether anything has happened to the gradients since the last step."""
        return bool(self.arrived or self._buckets.sent or (self.reduced and not self._stepped))

    @property
    def is_unsettled(self) -> bool:
        return bool(self.arrived or self.reduced) and not (self._is_final or self._stepped)

    # What autograd and the program do

    def on_pass(self) -> None:
        if not _patches.accumulates():
            return
        self._begin()
        self._threads.add(threading.get_ident())
        self.awaits_pass = self._is_final = self._has_dropped = False
        self.notes_streams = torch.cuda.is_initialized()
        if self.held:
            Variable._execution_engine.queue_callback(self._after_pass)

    def on_further_pass(self, index: int) -> None:
        if raw_grad(self.params[index]) is not self.reduced[index] or not _patches.accumulates():
            return
        if index not in self.held and not self._buckets.in_flight(index):
            self.find_held([index])
            if index in self.held:
                Variable._execution_engine.queue_callback(self._after_pass)
        set_raw_grad(self.params[index], None)
        self.arrived[index], self.guarded = None, True

    def on_gradient(self, index: int) -> None:
        if (param := self.params[index]).is_cuda:
            self._streams.add(torch.cuda.current_stream(param.device))

    def on_bucket(self, number: int) -> None:
        # Only sums can be reduced in parts, which a further pass would call for.
        if self._may_send and self.options.adds() and self.is_current:
            self._follow_streams()
            self._buckets.send(number, with_zeros=False)

    @_disable_dynamo
    def on_read(self, index: int) -> None:
        tap = self.taps[index]
        if self._stepped:
            self._stepped.mark()
            self.guarded = False
        elif _patches.is_compiling():
            # A graph reads `.grad` anew in each run, unless it was None when it was traced.
            self.watch()
            self.show(self.reduced.keys() - self.held.keys())
            if raw_grad(tap.param) is None and tap.param.requires_grad:
                set_raw_grad(tap.param, _patches.untraced(self.zeros, index))
        elif not self.is_current:
            self._wake()
            if tap.reducer not in (self, None):
                _ = tap.param.grad
        elif self.reduced or not self.reads_locally:
            self._follow_streams()
            self._settle(IN_BACKWARD if in_backward() else READING + max(self.passes))

    def on_write(self, index: int, value: Tensor | None) -> None:
        if self._stepped and value is not None:
            self._stepped.mark(assigned=index)
            self.guarded = False
        if value is not None and index in self.reduced and not self.guarded:
            self.reduced[index] = value  # it is made from what the program has read
            self.held.pop(index, None)
        else:
            self.discard([index], set_to_none=True)

    def discard(self, indices: list[int], set_to_none: bool) -> None:
        self._knows_held &= in_backward()
        is_complete = [i in self.reduced or self.passes[i] >= self.announced for i in indices]
        if not self._stepped and (self._has_dropped or any(is_complete)):
            self.discarded.update(indices)
            self._drops += not self._has_dropped
            self._has_dropped = True
        for index in indices:
            if self.reduced.pop(index, None) is not None and not self._stepped:
                self.dropped.add(index)
                if self._buckets.in_flight(index):
                    set_raw_grad(self.params[index], None if set_to_none else self.zeros(index))
            # What this rank sent from now on could be paired with what another has dropped.
            self._may_send &= index not in self.arrived and index not in self.dropped
            self.arrived.pop(index, None)
            self.held.pop(index, None)
            self.passes[index] = 0
        if not (self.arrived or self.reduced):
            self.guarded, self.awaits_pass = False, True

    def _follow_streams(self) -> None:
        """A request follows the current stream. Autograd joins the others only at its end."""
        for stream in list(self._streams) if in_backward() else ():
            if stream != (current := torch.cuda.current_stream(stream.device)):
                current.wait_stream(stream)

    def _wake(self) -> None:
        if _runtime.is_initialized():
            next(tap.users[-1] for tap in self.taps if tap.users).wake()

    def _after_pass(self) -> None:
        """No read of a held gradient can be intercepted, so each pass waits for its result."""
        self.confirm_held()
        if not self.held:
            return
        if self.is_current and (self.arrived or self._buckets.sent):
            self._settle(IN_BACKWARD)
            self.guarded = True
        self.awaits_pass = True

    # What the optimizer and the job do

    def synchronize(self, optimizer: object, whole: bool, exposes: bool) -> bool:
        """Settle for a step. Returns whether the gradients are whole, and not only the slices."""
        self._threads.add(threading.get_ident())
        self._begin(optimizer)
        if exposes or self.options.op == ops.Sum:
            self.watch()
        everyone = self._settle(STEPPING, whole)
        if self._buckets.is_stale:
            self._buckets.use(self._agreement.gather(self._buckets.propose())[0])
            self.restart_count()
        self._exposed |= exposes
        self._is_final = True
        if exposes:
            self._versions.has_looked = self._versions.were_synchronized = True
        return everyone.needs_whole

    def settle_if_begun(self) -> None:
        """All ranks call this. Afterwards all have only local parts, or all only reduced ones."""
        if self.is_current and self._agreement.on_any(bool(self.reduced)):
            self._settle(READING)

    def end_step(self, optimizer: object, whole: bool) -> None:
        if self._buckets.sent or self.arrived:  # a closure has raised
            return
        if not whole:  # leave no gradient to be read that is right only in this rank's slice
            self.drop_all()
        self._streams.clear()
        sums, within_reach = self.reduced, self._exposed or self.held
        self._start_afresh()
        if self.options.op == ops.Sum and sums:
            self.reduced, self._stepped, self.guarded = sums, SteppedSums(sums, optimizer), True
            if within_reach:
                self._stepped.mark()

    def answer(self, absent: list[int]) -> bool:
        """Attend the round of ranks that this one waits for in some other collective."""
        is_free = not self.position and threading.get_ident() in self._threads
        if not (is_free and self._agreement.is_summoned(absent, by_any_name=not self.is_current)):
            return False
        if self.is_current:
            self._settle(ANSWERING)
            self.guarded = True
        else:
            self._wake()  # its successor will answer
        return True

    def before_join(self) -> None:
        """What this rank has sent is now the others'. If all are joining, they share it out."""
        if not self._buckets.sent and (self._stepped or not self.reduced):
            return
        if self._settle(JOINING).highest == JOINING:
            self.hand_back(holders=len(self._agreement.gather(None)))
            return
        self.drop_all()
        self._start_afresh()

    def hand_back(self, holders: int = 0) -> None:
        """Leave only local gradients, which sum over these many ranks to the same result."""
        if self.is_current and (self.reduced or self._buckets.sent):
            self._begin()
            size, scale = len(self._reduction.process_set.ranks or ()), self._reduction.postscale
            share = {ops.Sum: 1 / scale, ops.Average: size}.get(self.options.op)
            with self._standing_at(STEPPING):
                self._buckets.land(whole=True)
                self.localize(share / (holders or size) if share else 1.0)
        self.abandon()
