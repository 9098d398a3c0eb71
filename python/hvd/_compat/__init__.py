"""Horovod's leftovers, which `horovod` re-exports."""

from hvd._common import split_list  # stored pickles look for it here, through `_moved`
from hvd._compat.absent import not_elastic, not_provided, require_extra
from hvd._compat.basics import HorovodBasics
from hvd._compat.data import AsyncDataLoaderMixin, BaseDataLoader
from hvd._compat.real_horovod import API_VERSION, find_conflict, warn_of_conflict
from hvd._compat.util import (
    ccl_built,
    ddl_built,
    env,
    extension_available,
    gloo_built,
    gpu_available,
    has_front_end,
    is_iterable,
    is_version_greater_equal_than,
    mpi_built,
    nccl_built,
    num_rank_is_power_2,
)

__all__ = [
    "API_VERSION",
    "AsyncDataLoaderMixin",
    "BaseDataLoader",
    "HorovodBasics",
    "ccl_built",
    "ddl_built",
    "env",
    "extension_available",
    "find_conflict",
    "gloo_built",
    "gpu_available",
    "has_front_end",
    "is_iterable",
    "is_version_greater_equal_than",
    "mpi_built",
    "nccl_built",
    "not_elastic",
    "not_provided",
    "num_rank_is_power_2",
    "require_extra",
    "split_list",
    "warn_of_conflict",
]
