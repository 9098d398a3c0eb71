"""Reading the small text files that people write by hand."""

import os
import re
from typing import IO

# Room for 100,000 hosts. Anything larger is the wrong file, or a device that never ends.
_MOST_BYTES = 8 << 20

UNDECODABLE = "\ufffd"  # stands for a byte that is not UTF-8, which does no harm in a comment


def read(path: str) -> bytes:
    """The file's bytes. ValueError if it is unreadable."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return read_open(file, path)
    except OSError as error:
        raise ValueError(f"{path or repr(path)}: {error.strerror}. Check the path.") from None


def read_open(file: IO[bytes], source: str) -> bytes:
    data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise ValueError(f"{source} is larger than {_MOST_BYTES >> 20} MiB. Check the path.")
    return data


def decode(data: bytes) -> str:
    return plain(data.decode("utf-8-sig", errors="replace"))


def plain(text: str) -> str:
    """`text` with one kind of line end, and one kind of space."""
    # Joined files have marks in the middle, and text from a web page has no-break spaces.
    return re.sub(r"\r\n?", "\n", text).replace("\ufeff", "").replace("\xa0", " ")


def encoding_advice(text: str, faulty: str) -> str:
    """What to add to an error about the `faulty` part of `text`, if the encoding explains it."""
    if "\0" in text:
        return " It has NUL bytes, as UTF-16 text does. Save it as UTF-8."
    return " It has bytes that are not UTF-8. Save it as UTF-8." if UNDECODABLE in faulty else ""
