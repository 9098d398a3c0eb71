"""From a rendezvous to a transport: where each rank listens, and how it proves who it is."""

import contextlib
import hmac
import pickle
import socket
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from hvd import _core
from hvd._bootstrap import arrivals, network
from hvd._bootstrap.tcp.launches import Launch, find_launch
from hvd._bootstrap.tcp.rendezvous import Rendezvous, Superseded
from hvd._common import Settings, tree_allgather


class _Site(NamedTuple):
    network: str  # equal where ranks share a loopback interface
    route: str | None  # the address from which it reaches the store, if that is on another host


class TcpBootstrap:
    """Some `ranks` of a launch, or else all."""

    outlives_peers = True

    def __init__(self, launch: Launch, ranks: Sequence[int], settings: Settings) -> None:
        self._given, self._settings = ranks, settings
        ranks = ranks or range(launch.size)
        self.rank, self.size = ranks.index(launch.rank), len(ranks)
        self.host: Hashable = network.machine(), socket.gethostname(), launch.host
        with contextlib.closing(launch.open_store()) as store:
            meeting = Rendezvous(store, launch, ranks, settings)
            own = _Site(network.stack(), (host := store.host()) and network.route_to_other(host))
            while not self._connect(meeting, own):
                pass
            try:
                self.allgather(None)  # or rank 0 might take away a store that some still read
            except BaseException:
                self.close()
                raise

    def allgather(self, value: object) -> list[Any]:
        def tell(peer: int, values: list[Any]) -> None:
            self._transport.send(peer, pickle.dumps(values))

        def hear(peer: int) -> list[Any]:
            return list(pickle.loads(self._transport.receive(peer)))

        with arrivals.reported(self._settings, self.rank):
            return tree_allgather(self.rank, self.size, value, tell, hear)

    def transport(self) -> _core.Transport:
        return self._transport

    def again(self) -> "TcpBootstrap":
        launch = find_launch()
        assert launch is not None
        return TcpBootstrap(launch, self._given, self._settings)

    def close(self) -> None:
        self._transport.close()

    def _connect(self, meeting: Rendezvous, own: _Site) -> bool:
        sites = [_Site(*site) for site in meeting.meet(own)]
        with network.listen(self._address(own, sites)) as listener:
            try:
                endpoints = meeting.exchange(listener.getsockname()[:2])
            except Superseded:
                return False
            self._transport = self._open(listener, endpoints, meeting.key())
        return True

    def _address(self, own: _Site, sites: list[_Site]) -> str:
        """Where the others can reach this rank.

        By default that is the address from which it reaches the store; or, on the store's own host,
        the one from which it would reach another rank.
        """
        others = [site for site in sites if site.network != own.network]
        if not others:
            return network.LOOPBACK
        known, wanted = network.addresses(), self._settings.interfaces
        if wanted:
            found = [known.get(name) for name in wanted]
        else:
            far = [site.route for site in others if site.route]
            found = [own.route, *map(network.route_to, far[:1]), *known.values()]
            found = [address for address in found if address and not network.is_loopback(address)]
        if address := next(filter(None, found), None):
            return address
        lacking = f"no address on {', '.join(wanted)}" if wanted else "no address but loopback"
        raise ValueError(
            f"init on rank {self.rank}: {socket.gethostname()} has {lacking}. Name one of "
            f"{list(known)} with --network-interface or HOROVOD_GLOO_IFACE."
        )

    def _open(
        self, listener: socket.socket, endpoints: list[tuple[str, int]], key: bytes
    ) -> _core.TcpTransport:
        def line(peer: int, purpose: str) -> tuple[str, int, bytes, bytes]:
            # Each pass opens one connection, once. So none is of use to whoever has seen it.
            shown, expected = (
                hmac.digest(key, f"{purpose} {sender} {receiver}".encode(), "sha256")
                for sender, receiver in ((self.rank, peer), (peer, self.rank))
            )
            return *endpoints[peer], shown, expected

        after, before = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        lines = [line(peer, "data") for peer in range(self.size)]
        lines += [line(after, f"watch {self.rank}"), line(before, f"watch {before}")]
        silence = self._settings.silence_seconds
        return _core.TcpTransport(self.rank, listener.fileno(), lines, silence)
