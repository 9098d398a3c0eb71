"""Making what is saved outlast a crash."""

import os
from pathlib import Path


def flush(path: Path) -> None:
    """Put a file's content, or a folder's list of names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems refuse for folders
            raise
    finally:
        os.close(descriptor)


def finish_tensor_file(file: Path) -> None:
    """Flush a file of safetensors', which ignores the umask, and make it as open as its folder."""
    file.chmod(file.parent.stat().st_mode & 0o666)
    flush(file)
