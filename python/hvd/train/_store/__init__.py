"""One model's parameters on several devices, and what combines their gradients."""

from hvd.train._store import likeness
from hvd.train._store.devices import Device, device_list, device_named, distinct_devices
from hvd.train._store.manager import MirrorManager
from hvd.train._store.parameter_store import ParameterStore
from hvd.train._store.servers import (
    AllreduceParameterServer,
    LocalParameterServer,
    ParameterServer,
    ShardedParameterServer,
    scale_gradients,
)

__all__ = [
    "AllreduceParameterServer",
    "Device",
    "LocalParameterServer",
    "MirrorManager",
    "ParameterServer",
    "ParameterStore",
    "ShardedParameterServer",
    "device_list",
    "device_named",
    "distinct_devices",
    "likeness",
    "scale_gradients",
]
