"""Horovod's questions about its build, answered for this one."""

from hvd._arrays import gpu
from hvd._bootstrap import MpiBootstrap, TcpBootstrap
from hvd._common import read_settings
from hvd._frameworks import has_front_end_loaded
from hvd._runtime import nccl
from hvd._runtime.current import current_world
from hvd.exceptions import HorovodInternalError


def mpi_built() -> bool:
    """True: any MPI is loaded at run time."""
    return True


def mpi_enabled() -> bool:
    """Whether `init` has found an MPI library and is using it."""
    world = current_world()
    return world is not None and isinstance(world.bootstrap, MpiBootstrap)


def gloo_built() -> bool:
    """True: the TCP transport serves wherever Horovod needs Gloo."""
    return True


def gloo_enabled() -> bool:
    """Whether this job runs over TCP, without MPI."""
    world = current_world()
    return world is not None and isinstance(world.bootstrap, TcpBootstrap)


def nccl_built() -> int:
    """NCCL's version code if it will carry this job's GPU tensors, and otherwise 0.

    Scripts scale their learning rate by this, since Adasum then averages within each host.
    """
    if has_front_end_loaded("tensorflow") and not has_front_end_loaded("torch"):
        return 0  # TensorFlow's tensors go through host memory
    world = current_world()
    settings = world.settings if world else read_settings()
    if settings.gpu != "nccl" or (world.gpu_problem if world else gpu.probe()):
        return 0
    try:
        return nccl.places(settings).version() if gpu.is_present() else 0
    except HorovodInternalError:  # which the first GPU collective will raise too
        return 0


def ddl_built() -> bool:
    """False: there is no DDL back end."""
    return False


def ccl_built() -> bool:
    """False: there is no oneCCL back end."""
    return False


def cuda_built() -> bool:
    """Whether the CUDA module was compiled. Without it, GPU tensors pass through host memory."""
    return gpu.is_built()


def rocm_built() -> bool:
    """False: there are no ROCm kernels."""
    return False
