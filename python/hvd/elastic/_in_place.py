"""`run` in an elastic job over TCP, whose surviving ranks keep their processes."""

import sys
from collections.abc import Callable
from typing import TypeVar

from hvd import _runtime
from hvd._runtime import recovery
from hvd.elastic import _launcher, _meeting
from hvd.elastic._commits import Call
from hvd.elastic._journal import Journal
from hvd.elastic._start import start, translating_errors
from hvd.elastic._state import State
from hvd.exceptions import (
    HorovodInternalError,
    HostsUpdatedInterrupt,
    MismatchError,
    PeerLostError,
    RankError,
)

T = TypeVar("T")

_calls = 0  # of `run`, in this process


class InPlace:
    """One call. Survivors take the commit as newcomers do, since only that is whole and agreed."""

    def __init__(
        self, state: State, describe: Callable[[], Call], reset: Callable[[], object]
    ) -> None:
        global _calls
        _calls += 1
        self._state, self._describe, self._reset = state, describe, reset
        self._journal = state._journal or Journal()
        self._number, self._sets = _calls, _runtime.sets_asked_for() if _calls == 1 else []
        self._is_passed_on = state._journal is not None  # by an earlier call
        self._has_started = False

    def run(self, call: Callable[[], T]) -> T:
        while True:
            try:
                try:
                    with translating_errors():
                        self._start()
                    result = call()
                    if _runtime.is_initialized():
                        self._state._check_replicas()
                    return result
                except HostsUpdatedInterrupt:
                    self._state._keep(is_progress=True)  # so it loses nothing, committed or not
            except HorovodInternalError as error:
                if not self._may_recover(error):
                    raise
            self._form_again()

    def _start(self) -> None:
        state = self._state
        if recovery.awaits_meeting():
            call = self._describe()
            where = call.function, call.origin, call.place
            _meeting.meet(_meeting.Position(self._number, where, self._sets), self._objection())
            state._journal = None
            start(state, self._describe, self._journal, lacking_commit=_restart_from_the_top)
            _meeting.check_leftovers(State._leftovers)
        else:
            start(state, self._describe, self._journal)
            if self._is_passed_on:  # a recovery must not go back into the earlier call's work
                state._keep(is_progress=True)
        self._has_started = True

    def _objection(self) -> str | None:
        if len(State._running) > 1 or _calls != self._number:
            return "one call of elastic.run is within another"
        if self._is_passed_on and not self._has_started:
            return "the last commit is that of an earlier call of elastic.run"
        return self._state._obstacle()

    def _may_recover(self, error: HorovodInternalError) -> bool:
        """horovodrun ends a job that keeps failing without a commit."""
        is_loss = isinstance(error, PeerLostError)
        if not (is_loss or self._has_started):  # the states differ, and would again
            return False
        # horovodrun reports a loss, and all ranks have the other two.
        is_shared = isinstance(error, MismatchError | RankError)
        if not is_loss and not (is_shared and _runtime.is_initialized() and _runtime.rank()):
            lines = str(error).splitlines() or [""]  # TensorFlow's have the stack of an op too
            cause = next((line for line in lines if "[Horovod" in line), lines[0])
            print(
                f"hvd: going back to the last commit, after: {cause}", file=sys.stderr, flush=True
            )
        return True

    def _form_again(self) -> None:
        try:
            with recovery.surviving():
                self._reset()
                if not recovery.awaits_meeting():  # the program's `reset` has kept the old world
                    _runtime.restart()
        except SystemExit:  # horovodrun has no place for this process
            _launcher.limit_time_to_leave()
            raise


def _restart_from_the_top() -> None:
    """The lost rank may have been the only one to load a checkpoint."""
    _meeting.restart_all("a rank was lost before the state was first shared")
