"""Files that outlast a crash."""

from hvd._storage.files import finish_tensor_file, flush

__all__ = ["finish_tensor_file", "flush"]
