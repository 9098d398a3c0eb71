"""The launcher's end of the channel to its ranks."""

import contextlib
import json
import secrets
import socket
import threading
from collections.abc import Callable, Iterator

from hvd._bootstrap import Bytes, Message, SignedConnection
from hvd.launch import _hosts
from hvd.launch._spec import JobSpec

# How long a connection may take to prove that it is a rank's. It sends the proof at once.
_PROOF_SECONDS = 30.0
_RETRY_SECONDS = 0.1

_QUESTIONS = [message for message in Message if message is not Message.ANSWER]

Answer = Callable[[Message, int, bytearray], Bytes]  # given a question, its subject and body


@contextlib.contextmanager
def serving(job: JobSpec, answer: Answer) -> Iterator[str]:
    """Answer the ranks of `job`, one at a time. Yields what they need to find us; it is a secret.

    Afterwards `answer` is never called, whatever a straggler may still send.
    """
    remote = next((host.name for host in job.placement if not host.is_local), None)
    addresses: list[str | tuple[str, int]]
    with socket.socket(socket.AF_INET if remote else socket.AF_UNIX) as listener:
        if remote:
            listener.bind(("", 0))
            port = listener.getsockname()[1]
            addresses = [(own, port) for own in _hosts.addresses_for(remote, job.interfaces)]
        else:
            addresses = [f"\0hvd-run-{secrets.token_hex(16)}"]  # neither a port nor a file
            listener.bind(addresses[0])
        listener.listen(socket.SOMAXCONN)
        server = _Server(listener, answer)
        try:
            yield json.dumps([server.key.hex(), addresses, job.start_seconds])
        finally:
            server.close()


class _Server:
    def __init__(self, listener: socket.socket, answer: Answer) -> None:
        self.key = secrets.token_bytes(32)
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
        # A rank whose connection breaks says so itself, and a stranger is owed nothing.
        with connection, contextlib.suppress(OSError):
            connection.settimeout(_PROOF_SECONDS)
            channel = SignedConnection(connection, self.key)
            while self._answer_next(channel):
                pass
        self._connections.discard(connection)

    def _answer_next(self, channel: SignedConnection) -> bool:
        message, subject, body = channel.receive(*_QUESTIONS)
        with self._turn:
            if self._closed.is_set():
                return False
            reply = b"" if message is Message.HELLO else self._answer(message, subject, body)
        channel.send(Message.ANSWER, subject, reply)
        return True
