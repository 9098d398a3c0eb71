"""Reading the small text files that people write by hand."""

import codecs
import os
import re
from typing import IO

# Room for 100,000 hosts. Anything larger is the wrong file, or a device that never ends.
_MOST_BYTES = 8 << 20


def read_lines(path: str) -> list[str]:
    """The file's lines, whatever its line ends and byte order mark. ValueError if unreadable."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return lines_in(file, path)
    except OSError as error:
        raise ValueError(f"{path or repr(path)}: {error.strerror}. Check the path.") from None


def lines_in(file: IO[bytes], source: str) -> list[str]:
    data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise ValueError(f"{source} is larger than {_MOST_BYTES >> 20} MiB. Check the path.")
    # Joined files have marks in the middle, and text from a web page has no-break spaces.
    text = _decode(data).replace("\ufeff", "").replace("\xa0", " ")
    return re.split(r"\r\n|\r|\n", text)


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def excerpt(text: str) -> str:
    """`text` quoted for a message, and cut short if it is long."""
    return repr(text if len(text) <= 80 else text[:77] + "...")
