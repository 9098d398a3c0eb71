"""What `RayExecutor.create_settings` returns."""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass
class Settings:
    """Read by each `start`."""

    timeout_s: float
    ssh_identity_file: str | None
    placement_group_timeout_s: float
    nics: Iterable[str] | None
    verbose: int = 1


def write_identity(path: str, key: str) -> None:
    """Unless the file exists. hvd has no use for it, but a script may count on it."""
    with contextlib.suppress(FileExistsError):
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with open(descriptor, "w") as file:
            file.write(key)
