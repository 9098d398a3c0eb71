"""`hvd-bench links`: which host or link is slow."""

from hvd.bench._links.command import main

__all__ = ["main"]
