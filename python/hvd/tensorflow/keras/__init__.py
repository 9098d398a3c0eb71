"""Horovod's API for `tf.keras`, also importable as `horovod.tensorflow.keras`.

It is `hvd.keras`, but for the order of some arguments.
"""

import hvd.tensorflow.keras.callbacks as _callbacks
from hvd._keras import DistributedOptimizer as _DistributedOptimizer
from hvd.keras import *  # noqa: F403
from hvd.keras import __all__ as __all__

callbacks = _callbacks  # type: ignore[misc]
DistributedOptimizer = _DistributedOptimizer  # type: ignore[assignment]
