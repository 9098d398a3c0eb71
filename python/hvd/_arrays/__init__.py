"""The arrays that collectives take: an adapter for each library."""

from hvd._arrays import gpu
from hvd._arrays.adapter import Adapter
from hvd._arrays.devices import run_on
from hvd._arrays.lookup import adapter_of, find_adapter

__all__ = ["Adapter", "adapter_of", "find_adapter", "gpu", "run_on"]
