"""Reduces the gradients of parameters that share a route, so that `.grad` only ever shows results.

Backward sends each bucket as it completes it, and never waits. Whatever then needs the gradients
*settles* them, in rounds that all ranks attend. In the usual step, one round finds that every rank
has sent every bucket.
"""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.autograd import Variable

from hvd import _runtime
from hvd._common import ops
from hvd._core import raw_grad, set_raw_grad
from hvd.torch import _patches
from hvd.torch._optimizer.agreement import (
    A_DROP,
    ANSWERING,
    IN_BACKWARD,
    JOINING,
    READING,
    STEPPING,
    Agreement,
    Standing,
)
from hvd.torch._optimizer.buckets import Buckets
from hvd.torch._optimizer.gradients import Gradients
from hvd.torch._optimizer.options import Options
from hvd.torch._optimizer.slow_path import SlowPath
from hvd.torch._optimizer.sums import SteppedSums
from hvd.torch._optimizer.taps import Tap
from hvd.torch._optimizer.versions import Versions
from hvd.torch._patches import in_backward
from hvd.torch._sharding import Route


class Reducer(Gradients):
    """A `Listener`. Without a `route` it is dormant, and the first read wakes its optimizer."""

    __slots__ = (
        *("passes", "announced", "arrived", "bucket_of", "missing"),
        *("reduced", "guarded", "awaits_pass"),
    )
    reads_locally = False  # while hvd's own loops weigh the passes that are not yet sent

    _exposed: bool  # whether any rank's program has had reduced gradients since the last step
    _drops: int  # how often it has dropped complete gradients, since the last round
    _is_final: bool  # whether all ranks have synchronized, and this one has run no pass since
    _has_dropped: bool  # since the last pass, which counts once however many calls it takes
    _stepped: SteppedSums | None  # while `reduced` has what the last step used

    def __init__(
        self, taps: Sequence[Tap], names: Sequence[str], options: Options, route: Route | None
    ) -> None:
        super().__init__([tap.param for tap in taps], names)
        self.taps, self.options, self.route = taps, options, route
        self._world = route and _runtime.current_world()
        self._reduction = options.reduction(*route or (options.process_set,))
        self._agreement = Agreement(names[0], self._reduction.process_set)
        self.position = 0  # while it is in a round
        self._threads = {threading.get_ident()}  # the only ones that may touch the gradients
        self.forget_plan()
        self._start_afresh()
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

    def on_bucket(self, number: int) -> None:
        # Only sums can be reduced in parts, which a further pass would call for.
        if self._may_send and self.options.adds() and self.is_current:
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

    def _wake(self) -> None:
        if _runtime.is_initialized():
            next(tap.users[-1] for tap in self.taps if tap.users).wake()

    def _after_pass(self) -> None:
        """No read of a held gradient can be intercepted, so each pass waits for its result."""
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

    def end_step(self, optimizer: object, whole: bool) -> None:
        if self._buckets.sent or self.arrived:  # a closure has raised
            return
        if not whole:  # leave no gradient to be read that is right only in this rank's slice
            self.drop_all()
        sums, within_reach = self.reduced, self._exposed or self.held
        self._start_afresh()
        if self.options.op == ops.Sum and sums:
            self.reduced, self._stepped, self.guarded = sums, SteppedSums(sums, optimizer), True
            if within_reach:
                self._stepped.mark()

    def watch(self) -> None:
        """Prepare for passes that follow a read, or a sum."""
        for tap in () if self.is_watched else self.taps:
            tap.watch()
        self.is_watched = True

    def restart_count(self) -> None:
        self.announced, self.passes = self.options.backward_passes_per_step, [0] * len(self.params)
        self.bucket_of = self._buckets.number_of
        self.missing = [len(bucket.indices) for bucket in self._buckets.plan]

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

    def abandon(self) -> None:
        """Leave to the engine what it may still write, and go back to before the first step."""
        for index in filter(self._buckets.in_flight, self.reduced):
            set_raw_grad(self.params[index], None)
        self.forget_plan()
        self._start_afresh()

    def forget_plan(self) -> None:
        gradients = weakref.proxy(self)  # a cycle would keep the model alive after its optimizer
        self._buckets = Buckets(gradients, self.options, self._reduction)
        self._versions = Versions(gradients, self._agreement, self._reduction)
        parts = self._buckets, self._versions, self._agreement, self._reduction
        self._slow_path = SlowPath(gradients, *parts)
        self.bucket_of, self._may_send = self._buckets.number_of, True
        self.dropped, self.discarded, self._drops = set(), set(), 0

    def _start_afresh(self) -> None:
        self.clear()
        self.restart_count()
        self.guarded, self.awaits_pass = False, True
        self._may_send, self._stepped = True, None
        self._knows_held = self._exposed = self._is_final = self._has_dropped = False
        self._drops = 0
        self._versions.clear()

    def _begin(self, optimizer: object = None) -> None:
        """Look at what is left in `.grad` from before."""
        if self._stepped:
            self._stepped.forget_changed(optimizer)
            self._stepped, self.guarded, self._exposed = None, False, bool(self.reduced)
        if not self._knows_held and not self._buckets.sent:
            self.find_held(range(len(self.params)))
            self._knows_held = True

    # Rounds

    @contextmanager
    def _standing_at(self, position: int) -> Iterator[None]:
        self.position = position
        try:
            with torch.inference_mode(False), torch.no_grad():
                yield
        except BaseException:
            self.abandon()
            raise
        finally:
            self.position = 0

    def _settle(self, position: int, whole: bool = True) -> Standing:
        """Attend rounds until no rank stands lower than this one, and so might still add more."""
        self._begin()
        if position != STEPPING:
            self.watch()
        self.guarded = False
        with self._standing_at(position):
            # Hooks may ask for a round for each parameter, which must not look at them all.
            if position != IN_BACKWARD and not (position == ANSWERING and self._exposed):
                self._send_rest()
            while True:
                own = position + (A_DROP * self._drops if position < ANSWERING else 0)
                everyone = self._round(own, whole)
                if position == ANSWERING or everyone.lowest == own:
                    break
            if position == STEPPING and everyone.exposed:
                self._versions.even_out(sorted(self.reduced))
        self._versions.has_looked |= position < ANSWERING
        return everyone

    def _send_rest(self) -> None:
        self.find_local()
        buckets = self._buckets
        if self._may_send and (self.arrived or buckets.sent):
            for number in range(len(buckets.plan)):
                if number not in buckets.sent:
                    buckets.send(number, with_zeros=True)

    def _round(self, position: int, whole: bool) -> Standing:
        """Cost: O(buckets), unless some rank has more than they hold."""
        sent, planned = len(self._buckets.sent), len(self._buckets.plan)
        more = bool(self.arrived or self.dropped) or not self._slow_path.has_run
        whole |= self._exposed or position != STEPPING
        flags = sent > 0, sent < planned, more or self._drops > 0, whole, self._exposed
        everyone = self._agreement.meet(Standing(position, position, self._drops, *flags))
        self._drops -= min(self._drops, everyone.readers_drops)
        adds = everyone.has_sent
        if everyone.has_more or (everyone.has_sent and everyone.has_unsent):
            adds |= self._slow_path.run(everyone, self._drops > 0, position == JOINING)
        else:
            self._buckets.land(everyone.needs_whole)
        if not everyone.is_for_a_hook and everyone.drops == everyone.readers_drops:
            self.fill()
        if adds:
            self._versions.has_looked, self._versions.has_added = False, not self.awaits_pass
        self._exposed = everyone.exposed or everyone.lowest < ANSWERING
        if not self._drops:
            self.awaits_pass, self._may_send, self._has_dropped = True, True, False
        return everyone
