"""Telling apart the ranks' output in a launcher's stream, by the tags that it inserts."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_LONGEST_TAG = 128


class Tags(NamedTuple):
    """How one launcher tags output."""

    whole: re.Pattern[bytes]  # group 1 is the rank; without one, the launcher itself speaks
    unfinished: re.Pattern[bytes]  # the start of a tag, at the end of what has arrived
    on_every_line: bool  # or only where the rank changes
    shown: str  # the tag that Horovod's users see with this launcher


HYDRA_PATTERN = "\x1d%r\x1f"
HYDRA = Tags(re.compile(rb"\x1d(\d+)\x1f"), re.compile(rb"\x1d\d*\Z"), True, "[{rank}] ")

_OPEN_MPI = rb"\[[\w.@-]{1,100},(\d+)\]<std(?:out|err)>:"
OPEN_MPI_4 = Tags(
    re.compile(_OPEN_MPI),
    re.compile(rb"\[[\w.@-]*(,\d*(\](<\w*>?)?)?)?\Z"),
    True,
    "[1,{rank}]<{stream}>:",
)
OPEN_MPI_5 = Tags(
    re.compile(_OPEN_MPI + rb" |^(?=-{74}$)", re.MULTILINE),  # its own messages open with a rule
    re.compile(rb"\[[\w.@-]*(,\d*(\](<\w*(>:?)?)?)?)?\Z"),
    False,
    "[1,{rank}]<{stream}>: ",
)


class Splitter:
    """Cuts one stream into pieces by rank, wherever the reads that deliver it happen to end."""

    def __init__(self, tags: Tags) -> None:
        self._tags = tags
        self._rank: int | None = None
        self._held = b""

    def split(self, data: bytes) -> Iterator[tuple[int | None, bytes]]:
        """Each piece with its rank, which is None for the launcher's own. Empty data ends it."""
        text, self._held = self._held + data, b""
        if data and (tag := self._tags.unfinished.search(text, max(0, len(text) - _LONGEST_TAG))):
            text, self._held = text[: tag.start()], tag[0]
        first, *rest = self._tags.whole.split(text)
        yield from self._attribute(first)
        for rank, piece in zip(rest[::2], rest[1::2], strict=True):
            self._rank = None if rank is None else int(rank)
            yield from self._attribute(piece)

    def _attribute(self, piece: bytes) -> Iterator[tuple[int | None, bytes]]:
        if self._tags.on_every_line and (end := piece.find(b"\n") + 1):
            yield self._rank, piece[:end]
            self._rank, piece = None, piece[end:]
        if piece:
            yield self._rank, piece
