"""Horovod's Keras API."""

import horovod.common  # noqa: F401
from hvd.keras import *  # noqa: F403
from hvd.keras import __all__ as __all__
