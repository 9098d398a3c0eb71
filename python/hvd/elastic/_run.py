"""`run`: resuming a training function from its state's last commit."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import numpy as np

from hvd import _collectives, _runtime
from hvd._bootstrap import Message, this_worker
from hvd._collectives import handles
from hvd._common import explain
from hvd.elastic import _calls, _launcher
from hvd.elastic._in_place import InPlace
from hvd.elastic._start import adapt, start, translating_errors
from hvd.elastic._state import State
from hvd.exceptions import HorovodInternalError, HostsUpdatedInterrupt

T = TypeVar("T")

# With no launcher to restart them, ranks can try again only if all have met the error. They wait
# this long to see, and give up after this many tries without a commit.
_AGREEMENT_SECONDS = 10.0
_POLL_SECONDS = 0.005
_MOST_TRIES = 3


def run(func: Callable[..., T]) -> Callable[..., T]:
    """Decorate `func(state, ...)` so that it resumes from the state's last commit.

    Without a commit, all ranks start from rank 0's state. In an elastic job, a failure or a change
    of hosts has the remaining ranks restore the last commit, call the reset callbacks, sync and
    call `func` again. Under MPI, and where a new rank cannot join, the whole script starts again.
    A worker whose slot is gone gets `SystemExit(0)`, and its `finally` blocks have 10 seconds.

    In a job that is not elastic, a `HorovodInternalError` that every rank has met restores the
    state and calls `func` again. It is raised if a rank is missing, or the third time without a
    commit in between.

    A script may have several states, and may skip finished phases when it starts again. A state is
    known by the lines that built it and the variables of the loops around them, then by the
    function and plain arguments of its first `run`, and last by its order. One unfinished commit of
    the same function is resumed even if the script was edited. The call raises ValueError, unless
    `HVD_RESUME=1`, if `HVD_COMMIT_DIR` holds:

    - an earlier job's commit of another state;
    - a finished job's commit, and the function, its arguments, the script or the command line has
      changed. The command line does not count for a function that reads `sys.argv` itself;
    - a commit of hvd 0.1.0, and the script has a scheduler outside the state, which that lacks.
    """
    return run_fn(func, _runtime.restart)


def run_fn(func: Callable[..., T], reset: Callable[[], object]) -> Callable[..., T]:
    """Like `run`, but ranks that keep their processes call `reset` for `shutdown` and `init`."""

    @functools.wraps(func)
    def resuming(state: State, *args: Any, **kwargs: Any) -> T:
        if not isinstance(state, State):
            problem = (
                f"the first argument of {getattr(func, '__name__', func)} is a "
                f"{type(state).__qualname__}. Pass the State first."
            )
            raise TypeError(explain("elastic.run", problem))
        call = translating_errors()(functools.partial(func, state, *args, **kwargs))
        inputs = args, kwargs, state._inputs()
        describe = functools.cache(functools.partial(_calls.describe, func, state._origin, inputs))
        begin = functools.partial(start, state, describe)
        if _runtime.is_initialized():
            for each in state._with_members():
                each._enter(describe)
        state._runs += 1
        State._running.append(state)
        try:
            if not _launcher.caller:
                result = _alone(begin, call, state, reset)
            else:
                with _telling_horovodrun():
                    if this_worker():
                        result = InPlace(state, describe, reset).run(call)
                    else:
                        result = _until_a_restart(begin, call, state)
        finally:
            state._runs -= 1
            State._running.pop()
        if state._journal is not None and not state._runs:
            state._journal.finish()
        return result

    return resuming


@contextlib.contextmanager
def _telling_horovodrun() -> Iterator[None]:
    """Say who is to blame, if the process is about to end."""
    try:
        yield
    except HorovodInternalError:
        _launcher.tell(Message.SECONDARY_FAILURE)
        _launcher.limit_time_to_leave()
        raise
    except SystemExit as leaving:
        if leaving.code:
            _launcher.tell(Message.FAULT)
        raise


def _until_a_restart(begin: Callable[[], None], call: Callable[[], T], state: State) -> T:
    try:
        begin()
        return call()
    except HostsUpdatedInterrupt:
        state._keep(is_progress=True)  # a change of hosts loses nothing, committed or not
        _leave_for_new_hosts()


def _leave_for_new_hosts() -> NoReturn:
    if _launcher.caller and _runtime.rank() == 0:
        _launcher.caller.ask(Message.RESIZE)
    _launcher.limit_time_to_leave()
    raise SystemExit(0)


def _alone(
    begin: Callable[[], None], call: Callable[[], T], state: State, reset: Callable[[], object]
) -> T:
    prepare: Callable[[], object] = begin
    tries, commits = 0, state._commits
    while True:
        try:
            prepare()
            return call()
        except HostsUpdatedInterrupt as interrupt:
            prepare = (lambda: None) if interrupt.skip_sync else state.sync
        except HorovodInternalError:
            tries, commits = tries + 1 if commits == state._commits else 1, state._commits
            if tries >= _MOST_TRIES or not _all_ranks_are_here():
                raise
            state.restore()
            prepare = begin
        reset()
        adapt(state)


def _all_ranks_are_here() -> bool:
    if not _runtime.is_initialized():
        return True
    deadline = time.monotonic() + _AGREEMENT_SECONDS
    try:
        handle = _collectives.allreduce_async(np.zeros(1), name="elastic.retry")
        while not handles.poll(handle):
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        handles.synchronize(handle)
    except HorovodInternalError:
        return False
    return True
