"""Single files: replacing one all at once, and noticing that one has changed."""

import contextlib
import os
import secrets
import zlib
from pathlib import Path
from typing import NamedTuple

_BLOCK = 1 << 20  # bytes read at once: more costs memory, and fewer costs calls


class Checksum(NamedTuple):
    """The fields' names are keys in manifests."""

    bytes: int
    crc32: int


def checksum(file: Path) -> Checksum:
    """Reads every byte, and holds one block of them at a time."""
    length = crc32 = 0
    with file.open("rb") as stream:
        while block := stream.read(_BLOCK):
            length, crc32 = length + len(block), zlib.crc32(block, crc32)
    return Checksum(length, crc32)


def replace_file(file: Path, data: bytes | bytearray | memoryview, mode: int = 0o666) -> None:
    """If this is cut short, `file` has its old content or all of `data`. The umask applies."""
    draft = file.with_name(f"{file.name}.{secrets.token_hex(8)}.partial")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(descriptor)
        draft.replace(file)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    flush(file.parent)


def remove_drafts(file: Path) -> None:
    """Remove what killed replacements of `file` left. One that is under way then fails."""
    for draft in file.parent.glob(f"{file.name}.*.partial"):
        with contextlib.suppress(OSError):
            draft.unlink()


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
