"""Without mpiexec, all that horovodrun tells a rank's process comes on its standard input.

First comes a briefing, which no command line could keep secret. Then come signals, mixed with the
pieces that `feed` describes. The line closes when horovodrun has gone, or has given this rank up.
"""

import json
import os
import signal
import threading
from collections.abc import Mapping
from typing import NamedTuple

from hvd.launch._rank.feed import LENGTH_BYTES, piece_of_input
from hvd.launch._rank.orders import Orders

_SIGNAL_BIT = 1 << (8 * LENGTH_BYTES - 1)  # marks a signal's number, in place of a length


class Briefing(NamedTuple):
    orders: Orders
    number: int  # which its frames bear: the rank, unless that can change
    has_input: bool
    folder: str
    env: Mapping[str, str]

    def encode(self) -> bytes:
        return piece_of_input(json.dumps(self).encode())


def piece_for_signal(number: int) -> bytes:
    return (_SIGNAL_BIT | number).to_bytes(LENGTH_BYTES, "big")


class Line:
    """Takes over standard input, and leaves a pipe in its place, as from mpiexec."""

    def __init__(self) -> None:
        self._line = os.dup(0)
        reader, self._input = os.pipe()
        os.dup2(reader, 0)
        os.close(reader)
        orders, *rest = json.loads(self._read(self._read_length()))
        self.briefing = Briefing(Orders(*orders), *rest)

    def listen(self) -> None:
        """On a thread, so that signals arrive while the relay is blocked."""
        threading.Thread(target=self._pass_on, args=(threading.get_ident(),), daemon=True).start()

    def _pass_on(self, main_thread: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while True:
            if (length := self._read_length()) & _SIGNAL_BIT:
                signal.pthread_kill(main_thread, length - _SIGNAL_BIT)
                continue
            piece = piece_of_input(self._read(length))
            while piece:  # it fits, since the last one has been read
                piece = piece[os.write(self._input, piece) :]

    def _read_length(self) -> int:
        return int.from_bytes(self._read(LENGTH_BYTES), "big")

    def _read(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            try:
                more = os.read(self._line, count - len(data))
            except OSError:  # sshd may give a socket
                more = b""
            if not more:
                os._exit(1)  # which takes the command along
            data += more
        return data
