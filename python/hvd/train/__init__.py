"""Training on PyTorch: a store of mirrored parameters, epoch loops, and checkpoints."""

from hvd.train._checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from hvd.train._history import EpochResult
from hvd.train._loop import fit, one_epoch, standing_in, validation_one_epoch
from hvd.train._store import (
    AllreduceParameterServer,
    LocalParameterServer,
    MirrorManager,
    ParameterServer,
    ParameterStore,
    ShardedParameterServer,
)

__all__ = [
    "AllreduceParameterServer",
    "CheckpointError",
    "EpochResult",
    "LocalParameterServer",
    "MirrorManager",
    "ParameterServer",
    "ParameterStore",
    "ShardedParameterServer",
    "fit",
    "load_checkpoint",
    "one_epoch",
    "save_checkpoint",
    "standing_in",
    "validation_one_epoch",
]
