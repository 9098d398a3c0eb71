"""The launcher's end of the channels to a job's ranks."""

import contextlib
import functools
import secrets
import threading
from collections.abc import Iterable, Mapping

from hvd import _bootstrap
from hvd._bootstrap import Answer, Bytes, Message, Silence, network
from hvd._common import launchers
from hvd.launch._hosts import Host
from hvd.launch._spec import JobSpec


class Channels:
    """Serves each of `services`, whose key is the variable for its invitation.

    No port is opened until a rank on another host needs one. `silence` is for the store's
    callers, who take no answer that is long enough to fill their buffers.
    """

    def __init__(
        self, job: JobSpec, services: Mapping[str, Answer], silence: Silence | None = None
    ) -> None:
        self._silence = silence
        self._job = job
        self._services = {
            name: functools.partial(_in_turn, threading.Lock(), answer)
            for name, answer in services.items()
        }
        self._keys = {name: secrets.token_bytes(32) for name in services}
        self._servers = contextlib.ExitStack()
        self._invitations: dict[bool, dict[str, str]] = {}  # for this host, and for any

    def invitations(self, hosts: Iterable[Host]) -> dict[str, str]:
        """The variables for ranks on `hosts`. They are secret."""
        remote = next((host.name for host in hosts if not host.is_local), None)
        if (is_local := remote is None) not in self._invitations:
            addresses = network.addresses_for(remote, self._job.interfaces) if remote else []
            self._invitations[is_local] = {
                name: self._servers.enter_context(
                    _bootstrap.serving(
                        answer,
                        addresses,
                        self._job.start_seconds,
                        self._keys[name],
                        self._silence if name == launchers.STORE else None,
                    )
                )
                for name, answer in self._services.items()
            }
        return self._invitations[is_local]

    def close(self) -> None:
        self._servers.close()


def _in_turn(
    turn: threading.Lock, answer: Answer, message: Message, subject: int, body: bytearray
) -> Bytes:
    with turn:  # a service may have two servers
        return answer(message, subject, body)
