from hvd._compat import HorovodBasics
from hvd._process_set import ProcessSet, global_process_set

__all__ = ["HorovodBasics", "ProcessSet", "global_process_set"]
