"""Horovod's import paths. Everything here is hvd's, re-exported."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["run"]
__version__ = "0.28.1"  # the level of Horovod's API that is provided; hvd has its own version

if TYPE_CHECKING:
    from hvd.launch import run
else:
    # On first use, so that asking whether Horovod is installed loads neither NumPy nor the core.
    def __getattr__(name):
        if name not in ("run", "runner"):
            raise AttributeError(f"module 'horovod' has no attribute {name!r}")
        runner = importlib.import_module("horovod.runner")
        return runner.run if name == "run" else runner
