"""Settles gradients, so that only reduced parts are left, in rounds that all ranks attend.

In the usual step, one round finds that every rank has sent every bucket.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from hvd._core import set_raw_grad
from hvd.torch._optimizer.agreement import (
    A_DROP,
    ANSWERING,
    IN_BACKWARD,
    JOINING,
    STEPPING,
    Agreement,
    Standing,
)
from hvd.torch._optimizer.buckets import Buckets
from hvd.torch._optimizer.gradients import Gradients
from hvd.torch._optimizer.options import Options
from hvd.torch._optimizer.reduction import Reduction
from hvd.torch._optimizer.slow_path import SlowPath
from hvd.torch._optimizer.sums import SteppedSums
from hvd.torch._optimizer.taps import Tap
from hvd.torch._optimizer.versions import Versions


class Rounds(Gradients):
    _exposed: bool  # whether any rank's program has had reduced gradients since the last step
    _drops: int  # how often it has dropped complete gradients, since the last round
    _is_final: bool  # whether all ranks have synchronized, and this one has run no pass since
    _has_dropped: bool  # since the last pass, which counts once however many calls it takes
    _stepped: SteppedSums | None  # while `reduced` has what the last step used

    def __init__(
        self, taps: Sequence[Tap], names: Sequence[str], options: Options, reduction: Reduction
    ) -> None:
        super().__init__([tap.param for tap in taps], names)
        self.taps, self.options, self._reduction = taps, options, reduction
        self._agreement = Agreement(names[0], reduction.process_set)
        self.position = 0  # while it is in a round
        self.forget_plan()
        self._start_afresh()

    def watch(self) -> None:
        """Prepare for passes that follow a read, or a sum."""
        for tap in () if self.is_watched else self.taps:
            tap.watch()
        self.is_watched = True

    def restart_count(self) -> None:
        self.announced, self.passes = self.options.backward_passes_per_step, [0] * len(self.params)
        self.bucket_of = self._buckets.number_of
        self.missing = [len(bucket.indices) for bucket in self._buckets.plan]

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
