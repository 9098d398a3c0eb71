"""What comes before each call of a training function, however the job is supervised."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hvd import _runtime
from hvd.elastic import _launcher
from hvd.elastic._commits import Call
from hvd.elastic._journal import Journal
from hvd.elastic._state import State
from hvd.exceptions import HorovodInternalError


def start(
    state: State,
    describe: Callable[[], Call],
    journal: Journal | None = None,
    lacking_commit: Callable[[], None] = lambda: None,
) -> None:
    """Give all ranks the same state, and make it the one to fall back on."""
    if state._journal is None and _runtime.is_initialized():
        journal = journal or Journal()
        if (file := journal.recover(describe)) is None:
            lacking_commit()
        else:
            with file:
                state._import(state._unpickle(file))
            state.restore()
            adapt(state)
        state._journal = journal
        state.sync()
        state._keep(is_progress=False)
    else:
        state.sync()
        state._outside = state._look_outside()


def adapt(state: State) -> None:
    state.on_reset()
    state._save_and_watch()  # or `sync` would undo what the callbacks did to the attributes


@contextmanager
def translating_errors() -> Iterator[None]:
    """A collective that fails within one of TensorFlow's ops raises an error of TensorFlow's."""
    try:
        yield
    except Exception as error:
        if _launcher.is_tensorflows(error, "Horovod", "UnknownError"):
            raise HorovodInternalError(error.message) from error  # type: ignore[attr-defined]
        raise
