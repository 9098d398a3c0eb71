"""The launcher's end of the channel to its ranks."""

import contextlib
import errno
import secrets
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hvd._bootstrap import network
from hvd._bootstrap.channel import Bytes, Message, SignedConnection, invitation

# How long a connection may take to prove that it is a rank's. It sends the proof at once.
_PROOF_SECONDS = 30.0
_RETRY_SECONDS = 0.1
_LONGEST_SILENCE_SECONDS = 86_400  # the kernel refuses much more
_UNANSWERED = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)

_QUESTIONS = [message for message in Message if message is not Message.ANSWER]

Answer = Callable[[Message, int, bytearray], Bytes]  # given a question, its subject and body


class Silence(NamedTuple):
    """`tell` gets the subject of a caller whose host has not answered ours for `seconds`."""

    seconds: float
    tell: Callable[[int], None]

    def watch(self, connection: socket.socket) -> None:
        """The kernels see to it, so a rank that is only busy or paused is not silent.

        The core sets the same options on the ranks' own sockets, in csrc/transport/tcp/socket.cpp.
        """
        seconds = min(self.seconds, _LONGEST_SILENCE_SECONDS)
        for option in socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL:
            connection.setsockopt(socket.IPPROTO_TCP, option, max(int(seconds / 6), 1))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * seconds))


@contextlib.contextmanager
def serving(
    answer: Answer,
    addresses: Sequence[str],
    connect_seconds: float,
    key: bytes = b"",
    silence: Silence | None = None,
) -> Iterator[str]:
    """Answer ranks, one at a time. Yields the invitation that a `Caller` needs; it is a secret.

    They will try each of this host's `addresses`, for `connect_seconds`. With none, they must be on
    this host. Afterwards `answer` is never called, whatever a straggler may still send.
    """
    places: list[str | tuple[str, int]]
    if addresses:
        listener = network.listen("")
        places = [(address, listener.getsockname()[1]) for address in addresses]
    else:
        places = [f"\0hvd-run-{secrets.token_hex(16)}"]  # neither a port nor a file
        listener = socket.create_server(places[0], family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
    key = key or secrets.token_bytes(32)
    with contextlib.closing(Server(listener, key, answer, silence if addresses else None)):
        yield invitation(key, places, connect_seconds)


class Server:
    """Answers those who have `key`, on threads of its own. It closes `listener`."""

    def __init__(
        self, listener: socket.socket, key: bytes, answer: Answer, silence: Silence | None = None
    ) -> None:
        self._silence = silence
        self._key = key
        self._listener = listener
        self._answer = answer
        self._turn = threading.Lock()
        self._closed = threading.Event()
        self._connections: set[socket.socket] = set()
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        with self._turn:
            self._closed.set()
        self._listener.shutdown(socket.SHUT_RDWR)  # wakes `accept`
        self._acceptor.join()
        self._listener.close()
        for connection in list(self._connections):  # a lost host never hangs up
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                connection = self._listener.accept()[0]
            except OSError:  # closed, or out of descriptors for the moment
                self._closed.wait(_RETRY_SECONDS)
            else:
                self._connections.add(connection)
                threading.Thread(target=self._converse, args=(connection,), daemon=True).start()

    def _converse(self, connection: socket.socket) -> None:
        subject = None
        try:
            connection.settimeout(_PROOF_SECONDS)
            channel = SignedConnection(connection, self._key)
            if self._silence is not None:
                self._silence.watch(connection)
            while (subject := self._answer_next(channel)) is not None:
                pass
        except OSError as error:
            # A rank whose connection breaks says so itself, and a stranger is owed nothing.
            if self._silence is not None and subject is not None and error.errno in _UNANSWERED:
                self._silence.tell(subject)
        finally:
            connection.close()
            self._connections.discard(connection)

    def _answer_next(self, channel: SignedConnection) -> int | None:
        """Returns the question's subject, unless the server has closed."""
        message, subject, body = channel.receive(*_QUESTIONS)
        with self._turn:
            if self._closed.is_set():
                return None
            reply = b"" if message is Message.HELLO else self._answer(message, subject, body)
        channel.send(Message.ANSWER, subject, reply)
        return subject
