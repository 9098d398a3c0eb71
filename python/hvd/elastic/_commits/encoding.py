"""The stored form of a commit: a header, a label, then the state. docs/formats.md describes it."""

import io
import json
import struct
import zlib
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from hvd._bootstrap import Bytes

FORMAT = 2

_MAGIC = b"\x89HVDCMT\n"
_HEADER = struct.Struct("<8sIIQQQ")  # magic, format, checksum, number, resumes, bytes that follow
_CHECKSUM = slice(12, 16)
# The label has a checksum of its own, so that a folder can be searched without reading the states.
_LABEL_HEADER = struct.Struct("<II")  # checksum, bytes in the label
_LABEL_START = _HEADER.size + _LABEL_HEADER.size


class Version(NamedTuple):
    """Of two commits of a state, the one with the greater version is the one to resume from."""

    number: int  # of the state's commits so far
    # A job that died may have left a commit that it never finished on a host that then returns.
    # The commit that took its number has more resumes behind it.
    resumes: int


class Call(NamedTuple):
    """The call of `run` that first got a state, as a script that starts again will repeat it."""

    function: str = ""
    origin: str = ""  # a digest of the place where the state was built
    place: str = ""  # of the call's
    inputs: str = ""  # of its plain arguments, and the state's plain values
    script: str = ""  # of the files that led to it, and the command line
    size: int = 0  # of the job, on which the inputs may depend


class Label(NamedTuple):
    """Whose commit it is. Of the labels of one state, the greatest is the latest."""

    version: Version
    is_finished: bool = False  # the function has returned since
    call: Call = Call()  # empty in format 1


class Damaged(ValueError):
    """The bytes are not a whole commit."""


def pack(label: Label, write_state: Callable[[BinaryIO], object]) -> memoryview:
    text = json.dumps({"finished": label.is_finished, "call": label.call}).encode()
    stream = io.BytesIO()
    stream.write(bytes(_LABEL_START) + text)
    write_state(stream)
    data = stream.getbuffer()
    _HEADER.pack_into(data, 0, _MAGIC, FORMAT, 0, *label.version, len(data) - _HEADER.size)
    _LABEL_HEADER.pack_into(data, _HEADER.size, _label_checksum(data, text), len(text))
    data[_CHECKSUM] = _checksum(data, FORMAT).to_bytes(4, "little")
    return data


def check(data: Bytes, source: str) -> None:
    """Raise unless `data`, which was read from `source`, is a commit that we understand."""
    if len(data) < _HEADER.size or data[: len(_MAGIC)] != _MAGIC:
        raise Damaged(f"{source} is not a commit")
    _, form, checksum, _, _, length = _HEADER.unpack_from(data)
    if length != len(data) - _HEADER.size:
        raise Damaged(f"{source} has {len(data)} bytes instead of {length + _HEADER.size}")
    if checksum != _checksum(data, form):
        raise Damaged(f"{source} does not match its checksum")
    if form not in (1, FORMAT):
        raise ValueError(
            f"{source} is a commit of format {form}, and this hvd reads up to {FORMAT}. "
            "Upgrade hvd."
        )


def read_label(file: BinaryIO, source: str) -> Label:
    """The label, checked. The state is read only if the label cannot vouch for itself."""
    data = file.read(_LABEL_START)
    if len(data) == _LABEL_START and _HEADER.unpack_from(data)[:2] == (_MAGIC, FORMAT):
        checksum, length = _LABEL_HEADER.unpack_from(data, _HEADER.size)
        data += file.read(length)
        if checksum == _label_checksum(data, data[_LABEL_START:]):
            return label_of(data)
    data += file.read()
    check(data, source)
    return label_of(data)


def label_of(data: Bytes) -> Label:
    _, form, _, number, resumes, _ = _HEADER.unpack_from(data)
    if form == 1:
        return Label(Version(number, resumes))
    fields = json.loads(bytes(data[_LABEL_START : _state_start(data)]))
    return Label(Version(number, resumes), fields["finished"], Call(*fields["call"]))


def state_in(data: Bytes) -> BinaryIO:
    return io.BytesIO(memoryview(data)[_state_start(data) :])


def as_finished(data: Bytes) -> memoryview:
    state = memoryview(data)[_state_start(data) :]
    return pack(label_of(data)._replace(is_finished=True), lambda file: file.write(state))


def _state_start(data: Bytes) -> int:
    if _HEADER.unpack_from(data)[1] == 1:
        return _HEADER.size
    return _LABEL_START + int(_LABEL_HEADER.unpack_from(data, _HEADER.size)[1])


def _checksum(data: Bytes, form: int) -> int:
    """Later formats must keep this rule, which tells them from a damaged format field."""
    before = 0 if form == 1 else zlib.crc32(data[: _CHECKSUM.start])
    return zlib.crc32(memoryview(data)[_CHECKSUM.stop :], before)


def _label_checksum(data: Bytes, text: bytes) -> int:
    return zlib.crc32(text, zlib.crc32(data[_CHECKSUM.stop : _HEADER.size]))
