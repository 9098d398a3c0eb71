"""Horovod's PyTorch API."""

from hvd.torch import *  # noqa: F403
from hvd.torch import __all__ as __all__

# isort: split
# Scripts reach these as attributes. They come last, to replace hvd's modules of the same names.
import horovod.common
import horovod.torch.compression
import horovod.torch.elastic
import horovod.torch.functions
import horovod.torch.mpi_ops
import horovod.torch.optimizer
import horovod.torch.sync_batch_norm  # noqa: F401
