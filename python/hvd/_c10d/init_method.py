"""`init_method="hvd://"`: the ranks are those that `hvd.init()` would find."""

import contextlib
import datetime
import socket
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch
from torch.distributed import TCPStore, default_pg_timeout  # type: ignore[attr-defined]

from hvd._bootstrap import Bootstrap, innermost, network
from hvd._c10d.options import seconds_of
from hvd._common import read_settings
from hvd._runtime import separate

_OPERATION = "init_process_group"
_PROBE_SECONDS = 5  # for each of rank 0's addresses; a firewall drops a connection in silence

# From the rendezvous to the creator, to which torch passes only the store.
_unclaimed: list[tuple[TCPStore, Bootstrap]] = []


def rendezvous(
    url: str, timeout: datetime.timedelta = default_pg_timeout, **_: object
) -> Iterator[tuple[TCPStore, int, int]]:
    """torch's handler. Groups of other back ends need the store; ours take the bootstrap."""
    _unclaimed.clear()
    bootstrap = separate.meet_by_launcher(_OPERATION, seconds_of(timeout))
    _check_place(url, bootstrap)
    store = _share_store(bootstrap, timeout)
    _unclaimed.append((store, bootstrap))
    yield store, bootstrap.rank, bootstrap.size


def take_bootstrap(store: Any, *, is_for_default: bool) -> Bootstrap | None:
    """The one that came with `store`, if any did."""
    if not (is_for_default and _unclaimed):
        return None
    shared, bootstrap = _unclaimed.pop()
    return bootstrap if innermost(store) is shared else None


def _check_place(url: str, bootstrap: Bootstrap) -> None:
    given = dict(parse_qsl(urlparse(url).query))
    for name, found in ("rank", bootstrap.rank), ("world_size", bootstrap.size):
        if given.get(name, "-1") not in ("-1", str(found)):
            raise ValueError(
                f"{_OPERATION} on rank {bootstrap.rank}: {name} is {given[name]}, but by the "
                f'launcher it is {found}. With init_method="hvd://", leave {name} out.'
            )


def _share_store(bootstrap: Bootstrap, timeout: datetime.timedelta) -> TCPStore:
    """Rank 0 serves it. All have connected on return, so that rank may then drop it."""
    sites = bootstrap.allgather((network.stack(), socket.gethostname()))
    far = [name for stack, name in sites if stack != sites[0][0]]
    store, offer = None, None
    if bootstrap.rank == 0:
        store, offer = _serve(far, timeout)
    near, addresses, port = bootstrap.allgather(offer)[0]
    if store is None:
        address = near if network.stack() == sites[0][0] else _reachable(addresses, port)
        if address:
            store = TCPStore(address, port, timeout=timeout)
    connected = bootstrap.allgather(store is not None)
    if store is None or not all(connected):
        raise RuntimeError(
            f"{_OPERATION} on rank {bootstrap.rank}: rank {connected.index(False)} cannot reach "
            f"rank 0's store on port {port} of {addresses}. Open the firewall between the hosts, "
            "or name an interface with --network-interface or HOROVOD_GLOO_IFACE."
        )
    return store


def _serve(
    far: list[str], timeout: datetime.timedelta
) -> tuple[TCPStore, tuple[str, list[str], int]]:
    """The store; and its address on this host, those for the hosts `far`, and its port."""
    addresses: list[str] = []
    bound = network.LOOPBACK
    if far:
        own, interfaces = network.addresses(), read_settings().interfaces
        bound = next((own[name] for name in interfaces if name in own), "")
        addresses = [bound] if bound else network.addresses_for(far[0], ())
    listener = network.listen(bound)  # torch itself would listen on every interface
    near, port = bound or network.LOOPBACK, listener.getsockname()[1]
    how: dict[str, Any] = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    if torch.__version__.startswith("2.7."):  # where only the older server takes a socket
        how["use_libuv"] = False
    return TCPStore(near, port, None, True, timeout, **how), (near, addresses, port)


def _reachable(addresses: list[str], port: int) -> str | None:
    own = network.addresses().values()  # every host may have a bridge with the same address
    for address in addresses:
        if address not in own and not network.is_loopback(address):
            with contextlib.suppress(OSError):
                socket.create_connection((address, port), _PROBE_SECONDS).close()
                return address
    return None
