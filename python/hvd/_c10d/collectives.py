"""Runs a group's collectives on its engine."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

from torch import Tensor

from hvd import _core
from hvd._c10d.call import BadArgument, Members, Plan
from hvd._c10d.futures import await_hook, this_thread
from hvd._c10d.options import UNSET
from hvd._c10d.pending import Pending
from hvd._c10d.tensors import bare
from hvd._c10d.timeouts import Timeouts
from hvd._c10d.work import After, Work, writing
from hvd.exceptions import HorovodInternalError


class Collectives:
    def __init__(
        self, engine: _core.Engine, members: Members, pending: Pending, timeouts: Timeouts
    ) -> None:
        self._engine = engine
        self._members = members
        self._pending = pending
        self._timeouts = timeouts
        self._finished = Work("a finished call", None, ())

    def start(self, plan: Plan, written: list[Tensor], read: list[Tensor], opts: Any) -> Work:
        """The plan's name is the operation's. A blocking call has ended when this returns."""
        if this_thread.hook is not None:
            await_hook()
        timeout = opts.timeout
        # Before torch 2.8 most options do not say, and the caller waits for the work.
        is_async = getattr(opts, "asyncOp", True)
        is_direct = not is_async and timeout == UNSET
        try:
            outputs, inputs = bare(written), bare(read)
            if self._pending.uses:
                self._pending.make_way(outputs, inputs)
            call = plan(self._members, outputs, inputs, opts)
        except Exception as failure:
            raise self._refusal(plan.__name__, failure) from None
        try:
            outcome: Any = (self._engine.run if is_direct else self._engine.submit)(
                call.kind,
                call.inputs,
                call.outputs,
                None,
                call.op,
                call.prescale,
                root=call.root,
                splits=call.splits,
                flat=call.flat,
                in_parts=call.in_parts,
            )
        except (TypeError, ValueError) as failure:  # which come before a request is numbered
            raise self._refusal(plan.__name__, failure) from None
        if is_direct:
            if call.finish is not None:
                with writing(outputs):
                    call.finish(outcome)
            return self._finished
        work = Work(self._members.label(plan.__name__), outcome, written or read, call.finish)
        self._pending.add(work, outputs, inputs, "collective")
        if call.finish is not None:
            work.when_settled()
        return self._hand_over(work, timeout, is_async)

    def barrier(self, opts: Any) -> Work:
        """It follows earlier collectives, but no messages: those may be meant for after it."""
        await_hook()
        pending = self._pending
        is_async = getattr(opts, "asyncOp", True)
        if not is_async and opts.timeout == UNSET and not pending.uses:
            self._engine.run("barrier", [], ordered=True)
            pending.raise_unheeded()
            return self._finished
        handle = After(
            pending.of_kind("collective"), self._engine.submit("barrier", [], ordered=True)
        )
        work = Work(self._members.label("barrier"), handle, (), pending.raise_unheeded)
        pending.add(work, (), (), "collective")
        return self._hand_over(work, opts.timeout, is_async)

    def _hand_over(self, work: Work, timeout: timedelta, is_async: bool) -> Work:
        if timeout != UNSET:
            self._timeouts.set_for(work, timeout, is_alone=len(self._pending.uses) <= 1)
        if not is_async:
            work.wait()
        return work

    def _refusal(self, operation: str, failure: Exception) -> Exception:
        """Fail the others' call too. They would pair it with this rank's next."""
        if isinstance(failure, BadArgument):
            failure = ValueError(f"{self._members.label(operation)}: {failure}")
        text = f"rank {self._members.ranks[self._members.rank]} failed. {failure}"
        with suppress(HorovodInternalError):
            self._engine.submit("allreduce", [], error=(type(failure).__name__, text))
        return failure
