"""Where the core looks for NCCL."""

import sys
from pathlib import Path

from hvd import _core
from hvd._common import Settings


def places(settings: Settings) -> _core.NcclPlaces:
    """HVD_NCCL_LIBRARY, and the copies that NVIDIA's wheels have put on Python's path."""
    paths = (Path(folder, "nvidia/nccl/lib/libnccl.so.2").absolute() for folder in sys.path)
    return _core.NcclPlaces(settings.nccl_library, [str(path) for path in paths if path.exists()])
