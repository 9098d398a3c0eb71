"""Key-value stores: a launcher's, torchrun's, or one that rank 0 keeps for a moment."""

import contextlib
import datetime
import time
from typing import Any, Protocol

from hvd._bootstrap import network
from hvd._bootstrap.channel import Bytes, Caller, Message, invitation
from hvd._bootstrap.server import Server
from hvd.exceptions import PeerLostError

_TORCH_PATIENCE = datetime.timedelta(minutes=30)  # as in `init_process_group`
_RETRY_SECONDS = 0.2  # each try looks up a name, which burdens the whole cluster


class Store(Protocol):
    secret: bytes  # the job's; empty if the launcher has none

    def reach(self) -> bool:
        """Whether the store is there yet. The rest follows only once it is."""

    def host(self) -> str | None:
        """Where it is; None for a Unix socket or a file."""

    def set(self, key: str, value: bytes) -> None: ...

    def get(self, key: str) -> Bytes:
        """Empty if the key has no value yet."""

    def close(self) -> None: ...


class Table:
    """The server's side of a `LauncherStore`."""

    def __init__(self) -> None:
        self._values: dict[bytes, bytes] = {}

    def answer(self, message: Message, _: int, body: bytearray) -> Bytes:
        key, _zero, value = bytes(body).partition(b"\0")
        if message is Message.SET:
            self._values[key] = value
            return b""
        return self._values.get(key, b"")


class LauncherStore:
    """That of horovodrun, or of Ray's or Spark's driver. Only those with the secret can use it."""

    def __init__(self, invited: str) -> None:
        self._caller = Caller(invited)
        self.secret = self._caller.key

    def reach(self) -> bool:
        self._caller.ask(Message.HELLO)
        return True

    def host(self) -> str | None:
        return self._caller.host

    def set(self, key: str, value: bytes) -> None:
        self._ask(Message.SET, key.encode() + b"\0" + value)

    def get(self, key: str) -> Bytes:
        return self._ask(Message.GET, key.encode())

    def close(self) -> None:
        self._caller.close()

    def _ask(self, message: Message, body: bytes) -> Bytes:
        return self._caller.ask(message, body)


class BorrowedPortStore(LauncherStore):
    """For a launcher that only names a host and a port. Rank 0 serves it until all have met.

    torch's store would make every job import torch. The port is free again after `close`.
    """

    def __init__(
        self, host: str, port: int, secret: bytes, *, serves: bool, is_one_host: bool
    ) -> None:
        self._server = None
        if is_one_host:
            host = network.LOOPBACK
        if serves:
            try:
                listener = network.listen(host if is_one_host else "", port)
            except OSError as error:
                raise RuntimeError(
                    f"init on rank 0: cannot listen on MASTER_PORT={port} ({error.strerror}). "
                    "Choose a free port."
                ) from None
            self._server = Server(listener, secret, Table().answer)
        super().__init__(invitation(secret, [(host, port)], 0))

    def reach(self) -> bool:
        with contextlib.suppress(ConnectionError):  # rank 0 may start late, and so may its name
            return super().reach()
        time.sleep(_RETRY_SECONDS)
        return False

    def _ask(self, message: Message, body: bytes) -> Bytes:
        try:
            return super()._ask(message, body)
        except OSError as error:
            problem = "rank 0 was lost while the job was forming. See its output for the cause."
            raise PeerLostError(f"init: {problem}") from error

    def close(self) -> None:
        super().close()
        if self._server is not None:
            self._server.close()


def innermost(store: Any) -> Any:
    """One of torch's stores, without the prefixes around it."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


class TorchStore:
    """Any of torch's. It is open to whoever can reach it."""

    def __init__(self, store: Any, secret: bytes) -> None:
        self.secret, self._store = secret, store

    @classmethod
    def at(cls, host: str, port: int, secret: bytes, *, serves: bool) -> "TorchStore":
        """If this rank `serves`, it shares torch's own server."""
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        store = TCPStore(
            host, port, None, serves, _TORCH_PATIENCE, wait_for_workers=False, multi_tenant=True
        )
        return cls(store, secret)

    def reach(self) -> bool:
        return True

    def host(self) -> str | None:
        return getattr(innermost(self._store), "host", None)

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> Bytes:
        return self._store.get(key) if self._store.check([key]) else b""

    def close(self) -> None:
        self._store = None
