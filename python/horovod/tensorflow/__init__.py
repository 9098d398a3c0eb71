"""Horovod's TensorFlow API."""

import horovod.common  # noqa: F401
from horovod.tensorflow import compression, functions, mpi_ops, sync_batch_norm, util  # noqa: F401
from hvd.tensorflow import *  # noqa: F403
from hvd.tensorflow import __all__ as __all__
