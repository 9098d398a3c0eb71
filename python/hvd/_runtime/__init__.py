"""The job: `init`, `shutdown`, process sets, the timeline and the report."""

from hvd._runtime import recovery, separate, worlds
from hvd._runtime.build import (
    ccl_built,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    mpi_built,
    mpi_enabled,
    nccl_built,
    rocm_built,
)
from hvd._runtime.current import (
    cross_rank,
    cross_size,
    current_world,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
    mpi_threads_supported,
    rank,
    require_world,
    size,
    uses_nccl,
    watch,
)
from hvd._runtime.lifecycle import init, leave_for_good, restart, shutdown
from hvd._runtime.process_sets import (
    add_process_set,
    ensure_sets,
    find_set,
    ranks_by_id,
    remove_process_set,
    sets_asked_for,
)
from hvd._runtime.reports import report
from hvd._runtime.timeline import start_timeline, stop_timeline
from hvd._runtime.world import World

__all__ = [
    "World",
    "add_process_set",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "current_world",
    "ddl_built",
    "ensure_sets",
    "find_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "is_initialized",
    "leave_for_good",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "ranks_by_id",
    "recovery",
    "remove_process_set",
    "report",
    "require_world",
    "restart",
    "rocm_built",
    "separate",
    "sets_asked_for",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
    "uses_nccl",
    "watch",
    "worlds",
]
