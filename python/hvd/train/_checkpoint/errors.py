"""How saving and loading fail. Users' pickles name `CheckpointError` here, so it cannot move."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from hvd._collectives import all_or_none
from hvd._common import explain
from hvd._storage import Unfit


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved or loaded. It is raised on every rank."""


@contextmanager
def step(operation: str, path: Path) -> Iterator[None]:
    """Local work on the checkpoint at `path`, which fails on all ranks or on none."""
    try:
        with all_or_none(operation), _explained(operation, path):
            yield
    except RuntimeError as failure:
        if type(failure) is not RuntimeError:
            raise
        raise CheckpointError(*failure.args) from None  # another rank's, which lost its class


@contextmanager
def _explained(operation: str, path: Path) -> Iterator[None]:
    try:
        yield
    except Unfit as unfit:
        raise CheckpointError(explain(operation, f"{path}: {unfit}")) from None
    except (OSError, SafetensorError) as cause:
        problem = f"{path}: {cause}. Check the path, its permissions and the free space."
        raise CheckpointError(explain(operation, problem)) from cause
    except Exception as cause:
        raise CheckpointError(explain(operation, f"{path}: {cause!r}.")) from cause
