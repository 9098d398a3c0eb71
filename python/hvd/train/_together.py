"""Making one rank's failure the failure of all, so that none is left waiting."""

from contextlib import AbstractContextManager

from hvd import _runtime
from hvd._process_set import global_process_set
from hvd.parallel import _base


def together(operation: str) -> AbstractContextManager[_base.Terms]:
    """Raise on all ranks if the block raises on any, or if they put in unequal terms."""
    _runtime.require_world(operation)
    return _base.together(operation, global_process_set)
