"""Horovod's questions about its build, answered for this one."""

from hvd._arrays import gpu
from hvd._bootstrap import MpiBootstrap
from hvd._runtime.current import current_world


def mpi_built() -> bool:
    """True: any MPI is loaded at run time."""
    return True


def mpi_enabled() -> bool:
    """Whether `init` has found an MPI library and is using it."""
    world = current_world()
    return world is not None and isinstance(world.bootstrap, MpiBootstrap)


def gloo_built() -> bool:
    """False: there is no Gloo back end."""
    return False


def gloo_enabled() -> bool:
    """False: there is no Gloo back end."""
    return False


def nccl_built() -> int:
    """0, in place of NCCL's version code: there is no NCCL back end."""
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
