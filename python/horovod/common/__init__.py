"""Horovod's framework-independent modules."""

from hvd._compat import warn_of_conflict as _warn_of_conflict

# Whatever is left of a real Horovod imports this package before it fails.
_warn_of_conflict()

# Scripts reach these as attributes.
from horovod.common import basics, elastic, exceptions, process_sets, util  # noqa: E402, F401
