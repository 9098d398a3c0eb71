from hvd._process_set import ProcessSet, global_process_set
from hvd._runtime import add_process_set, remove_process_set

__all__ = ["ProcessSet", "add_process_set", "global_process_set", "remove_process_set"]
