"""What horovodrun tells a rank's process, which under mpiexec is on its command line."""

import base64
import json
import os
import sys
import zlib
from collections.abc import Sequence
from typing import NamedTuple

_WORD_BYTES = 60_000  # Linux refuses an argument of 128 KiB
_SCRIPT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "__main__.py")

PROGRAM = [sys.executable, "-I", "-S", "-B", _SCRIPT]


class Orders(NamedTuple):
    command: Sequence[str]
    path: str  # the user's PATH
    size: int
    gloo_placement: Sequence[tuple[str, int]]  # empty unless ranks are to get Gloo's variables
    torch_placement: Sequence[tuple[str, int]]  # likewise for torchrun's
    silence_seconds: float  # a rank reports that it is alive well within this
    relays_output: bool  # or the command writes straight to mpiexec
    relays_input: bool  # or it reads straight from mpiexec
    carriers: Sequence[tuple[int, int]]  # signals, each with the one that mpiexec brings for it

    def command_line(self) -> list[str]:
        """What mpiexec should start.

        The orders travel encoded, because launchers act on a ":" or a "--mca" anywhere in them,
        and compressed, because Open MPI copies them into one environment variable.
        """
        text = base64.b64encode(zlib.compress(json.dumps(self).encode())).decode()
        words = [text[start : start + _WORD_BYTES] for start in range(0, len(text), _WORD_BYTES)]
        return [*PROGRAM, *words]

    @classmethod
    def from_arguments(cls, words: Sequence[str]) -> "Orders":
        return cls(*json.loads(zlib.decompress(base64.b64decode("".join(words)))))
