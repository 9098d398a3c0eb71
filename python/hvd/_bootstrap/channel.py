"""Messages between a launcher and its ranks, signed with a key that only they have.

A message is a header, its signature, a body and its signature. The header is checked first, so a
stranger can make us neither unpickle nor allocate anything. Messages are not encrypted.
"""

import enum
import hmac
import json
import os
import socket
import struct
import time
from collections.abc import Sequence
from typing import Any

from hvd._common import launchers

Bytes = bytes | bytearray | memoryview

# Each holds an invitation. Unlike a command line, other users cannot read it.
RUN_VARIABLE = "HVD_RUN_CHANNEL"
ELASTIC_VARIABLE = "HVD_ELASTIC_CHANNEL"

_HEADER = struct.Struct("!BIQ")  # message, subject, bytes in the body
_SIGNATURE_BYTES = 32
# A body is signed piece by piece, so that both ends work on it while it travels.
_PIECE_BYTES = 256 << 10
# An address that drops packets costs this long at first, and twice as long with each round.
_FIRST_WAIT_SECONDS = 1.0
# Firewalls forget connections that idle for some minutes.
_KEEP_ALIVE_SECONDS = 30


class Message(enum.IntEnum):
    """What a rank asks. Asking twice does no harm.

    Unless noted, the subject is the rank, or its worker's number where ranks can change.
    """

    ANSWER = 0  # being signed, no question can pass for its own answer
    HELLO = 1
    # `run`:
    TASK = 2
    RESULT = 3
    FAILURE = 4
    # Elastic jobs:
    KEEP = 5  # the subject is the state whose commit this is
    RECALL = 6  # likewise
    NEWS = 7  # have the hosts changed? Spark's tasks ask likewise whether to go on
    RESIZE = 8  # the ranks are leaving, because they have
    FAULT = 9  # this rank's program has failed
    SECONDARY_FAILURE = 10  # this rank is leaving, because a collective has failed
    # Jobs over TCP:
    SET = 11  # the body is a key, a zero byte and a value
    GET = 12  # the body is a key; the answer is its value, or empty
    PLACE = 13  # see tcp/worker.py


class SignedConnection:
    """One rank's connection, from either end."""

    def __init__(self, connection: socket.socket, key: bytes) -> None:
        self.connection = connection
        self._key = key
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEP_ALIVE_SECONDS)

    def send(self, message: Message, subject: int, body: Bytes = b"") -> None:
        header = _HEADER.pack(message, subject, len(body))
        self.connection.sendall(header + self._signer(b"header", header).digest())
        signer = self._signer(b"body", header)
        for start in range(0, len(body), _PIECE_BYTES):
            piece = memoryview(body)[start : start + _PIECE_BYTES]
            self.connection.sendall(piece)
            signer.update(piece)
        self.connection.sendall(signer.digest())

    def receive(self, *expected: Message) -> tuple[Message, int, bytearray]:
        """The next message, subject and body. ConnectionError unless signed and `expected`."""
        header = self._read(_HEADER.size)
        self._verify(self._signer(b"header", header))
        message, subject, length = _HEADER.unpack(header)
        if message not in expected:
            raise ConnectionError("the message is out of turn")
        self.connection.settimeout(None)  # only strangers are on the clock
        signer = self._signer(b"body", header)
        body = self._read(length, signer)
        self._verify(signer)
        return Message(message), subject, body

    def _signer(self, part: bytes, header: bytes | bytearray) -> hmac.HMAC:
        return hmac.new(self._key, part + header, "sha256")

    def _verify(self, signer: hmac.HMAC) -> None:
        if not hmac.compare_digest(self._read(_SIGNATURE_BYTES), signer.digest()):
            raise ConnectionError("the message does not have this job's signature")

    def _read(self, length: int, signer: hmac.HMAC | None = None) -> bytearray:
        data = bytearray(length)
        rest = memoryview(data)
        while rest:
            if not (count := self.connection.recv_into(rest[:_PIECE_BYTES])):
                raise ConnectionError("the connection was closed")
            if signer is not None:
                signer.update(rest[:count])
            rest = rest[count:]
        return data


def invitation(
    key: bytes, addresses: Sequence[str | tuple[str, int]], connect_seconds: float
) -> str:
    """All that a `Caller` needs. An address is a Unix socket's name, or a host and a port."""
    return json.dumps([key.hex(), addresses, connect_seconds])


class Caller:
    """A rank's end. `secret` is an `invitation`."""

    def __init__(self, secret: str) -> None:
        key, self._addresses, self._connect_seconds = json.loads(secret)
        self.key = bytes.fromhex(key)
        self.host: str | None = None  # the launcher's address that last answered, if it has one
        self._channel: SignedConnection | None = None
        # horovodrun sets the second under any MPI.
        names = launchers.WORKER, launchers.OPEN_MPI.rank, launchers.GLOO.rank
        self.rank = next((int(os.environ[name]) for name in names if name in os.environ), 0)

    def ask(self, message: Message, body: Bytes = b"", subject: int | None = None) -> bytearray:
        """The launcher's answer. A connection that has broken is replaced once."""
        question = message, self.rank if subject is None else subject, body
        try:
            if self._channel is not None:
                return self._exchange(self._channel, *question)
        except OSError:
            pass
        return self._exchange(self._connect(), *question)

    def close(self) -> None:
        """Hang up until the next question."""
        if self._channel is not None:
            self._channel.connection.close()
            self._channel = None

    def _exchange(
        self, channel: SignedConnection, message: Message, subject: int, body: Bytes
    ) -> bytearray:
        self._channel = channel
        try:
            channel.send(message, subject, body)
            return channel.receive(Message.ANSWER)[2]
        except BaseException:
            self.close()  # or the next question would get this one's answer
            raise

    def _connect(self) -> SignedConnection:
        """Greet each of the launcher's addresses, until one answers."""
        deadline, wait = time.monotonic() + self._connect_seconds, _FIRST_WAIT_SECONDS
        while True:
            errors = []
            for address in self._addresses:
                try:
                    return self._greet(address, wait)
                except OSError as error:
                    self.close()
                    errors.append(f"{address!r}: {error}")
            if time.monotonic() > deadline:
                raise ConnectionError(
                    f"rank {self.rank} cannot reach its launcher ({'; '.join(errors)}). Let this "
                    "host connect to the launcher's, or name the network interfaces to use."
                )
            time.sleep(_FIRST_WAIT_SECONDS)
            wait *= 2

    def _greet(self, address: str | list[Any], wait: float) -> SignedConnection:
        if isinstance(address, str):
            connection = socket.socket(socket.AF_UNIX)
            self._channel = channel = SignedConnection(connection, self.key)
            connection.settimeout(wait)
            connection.connect(address)
        else:
            channel = SignedConnection(socket.create_connection(tuple(address), wait), self.key)
            self.host = channel.connection.getpeername()[0]
        self._exchange(channel, Message.HELLO, self.rank, b"")
        return channel
