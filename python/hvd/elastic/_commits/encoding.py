"""The stored form of a commit: a header, then the state. docs/elastic.md describes it."""

import io
import struct
import zlib
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from hvd._bootstrap import Bytes

FORMAT = 1

_MAGIC = b"\x89HVDCMT\n"
_HEADER = struct.Struct("<8sIIQQQ")  # magic, format, checksum, number, resumes, bytes that follow
_CHECKED_FROM = 16  # the checksum covers all that follows it


class Version(NamedTuple):
    """Of two commits of a state, the one with the greater version is the one to resume from."""

    number: int  # of the state's commits so far
    # A job that died may have left a commit that it never finished on a host that then returns.
    # The commit that took its number has more resumes behind it.
    resumes: int


class Damaged(ValueError):
    """The bytes are not a whole commit."""


def pack(version: Version, write_state: Callable[[BinaryIO], None]) -> memoryview:
    stream = io.BytesIO()
    stream.write(bytes(_HEADER.size))
    write_state(stream)
    data = stream.getbuffer()
    fields = (*version, len(data) - _HEADER.size)
    _HEADER.pack_into(data, 0, _MAGIC, FORMAT, 0, *fields)
    _HEADER.pack_into(data, 0, _MAGIC, FORMAT, zlib.crc32(data[_CHECKED_FROM:]), *fields)
    return data


def check(data: Bytes, source: str) -> None:
    """Raise unless `data`, which was read from `source`, is a commit that we understand."""
    if len(data) < _HEADER.size or data[: len(_MAGIC)] != _MAGIC:
        raise Damaged(f"{source} is not a commit")
    _, form, checksum, _, _, length = _HEADER.unpack_from(data)
    if form != FORMAT:
        raise ValueError(
            f"{source} is a commit of format {form}, and this hvd reads format {FORMAT}. "
            "Upgrade hvd."
        )
    if length != len(data) - _HEADER.size:
        raise Damaged(f"{source} has {len(data)} bytes instead of {length + _HEADER.size}")
    if checksum != zlib.crc32(memoryview(data)[_CHECKED_FROM:]):
        raise Damaged(f"{source} does not match its checksum")


def version_of(data: Bytes) -> Version:
    return Version(*_HEADER.unpack_from(data)[3:5])


def state_in(data: Bytes) -> BinaryIO:
    return io.BytesIO(memoryview(data)[_HEADER.size :])
