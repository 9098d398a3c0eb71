"""One rank's exception, carried to the others by the request that they are waiting for."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hvd._common import explain, require_rank
from hvd._process_set import ProcessSet, engine_of
from hvd.exceptions import HorovodInternalError, RankError

# What the other ranks can raise in their turn, the most specific first.
_CLASSES = IndexError, TypeError, ValueError, FileNotFoundError, OSError, RuntimeError, Exception


@contextmanager
def failing(
    kind: str, name: str | None, process_set: ProcessSet, *, grouped: bool = False
) -> Iterator[None]:
    """If the block raises, the other members' collective of this kind and name raises RankError.

    That costs nothing unless it does, so it suits a training step.
    """
    try:
        yield
    except Exception as failure:
        cause = next(known.__name__ for known in _CLASSES if isinstance(failure, known))
        with suppress(HorovodInternalError):
            engine = engine_of(process_set, kind)
            text = f"rank {require_rank(kind)} failed. {failure}"
            engine.run(kind, [], name=name, grouped=grouped, error=(cause, text))
        raise


def as_raised(operation: str, error: RankError) -> Exception:
    """The error in the class that it had within another rank's `failing`, if it began there."""
    for known in _CLASSES:
        if known.__name__ == error._cause:
            return known(explain(operation, str(error)))
    return error


@contextmanager
def explaining(operation: str) -> Iterator[None]:
    """Open another rank's error with the operation and this rank, and leave it a RankError."""
    try:
        yield
    except RankError as error:
        raise RankError(explain(operation, str(error))) from None
