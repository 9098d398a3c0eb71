"""`HorovodBasics`: the functions that every front end shares, as one object."""

from hvd import _runtime


class HorovodBasics:
    """Horovod makes one for each native extension. Here all stand for the same core."""

    def __init__(self, pkg_path: str = "", *args: str) -> None:
        """The arguments, which locate an extension, are ignored."""

    init = staticmethod(_runtime.init)
    shutdown = staticmethod(_runtime.shutdown)
    start_timeline = staticmethod(_runtime.start_timeline)
    stop_timeline = staticmethod(_runtime.stop_timeline)

    is_initialized = staticmethod(_runtime.is_initialized)
    rank = staticmethod(_runtime.rank)
    size = staticmethod(_runtime.size)
    local_rank = staticmethod(_runtime.local_rank)
    local_size = staticmethod(_runtime.local_size)
    cross_rank = staticmethod(_runtime.cross_rank)
    cross_size = staticmethod(_runtime.cross_size)
    is_homogeneous = staticmethod(_runtime.is_homogeneous)
    mpi_threads_supported = staticmethod(_runtime.mpi_threads_supported)

    mpi_built = staticmethod(_runtime.mpi_built)
    mpi_enabled = staticmethod(_runtime.mpi_enabled)
    gloo_built = staticmethod(_runtime.gloo_built)
    gloo_enabled = staticmethod(_runtime.gloo_enabled)
    nccl_built = staticmethod(_runtime.nccl_built)
    ddl_built = staticmethod(_runtime.ddl_built)
    ccl_built = staticmethod(_runtime.ccl_built)
    cuda_built = staticmethod(_runtime.cuda_built)
    rocm_built = staticmethod(_runtime.rocm_built)

    _get_process_set_ids_and_ranks = staticmethod(_runtime.ranks_by_id)
