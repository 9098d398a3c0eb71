"""What a launcher without MPI has told this process: its place, and where the store is."""

import functools
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

from hvd._bootstrap.tcp.stores import BorrowedPortStore, LauncherStore, Store, TorchStore
from hvd._bootstrap.tcp.worker import this_worker
from hvd._common import launchers

SECRET_VARIABLE = "HVD_SECRET"


class Launch(NamedTuple):
    rank: int
    size: int
    host: str | None  # the launcher's word for it, which may divide a machine
    open_store: Callable[[], Store]
    generation: int = 0
    check: Callable[[], None] = lambda: None  # raises once the others will never come
    rank_0_serves: bool = False


def find_launch() -> Launch | None:
    """None under an MPI launcher, and for a lone process."""
    if launchers.is_under_torchrun():
        rank, size = _place(launchers.TORCHRUN)
        return _under_torchrun(rank, size) if size > 1 else None
    if not (invited := os.environ.get(launchers.STORE)):
        return None
    store = functools.partial(LauncherStore, invited)
    launch = Launch(*_place(launchers.GLOO), os.environ.get(launchers.HOST), store)
    if worker := this_worker():
        return launch._replace(generation=worker.generation, check=worker.check_place)
    return launch


def launch_with(store: object, rank: int, size: int) -> Launch:
    """For ranks that already share one of torch's stores."""
    return Launch(rank, size, os.environ.get("GROUP_RANK"), lambda: TorchStore(store, _secret()))


def _secret() -> bytes:
    return os.environb.get(SECRET_VARIABLE.encode(), b"")


def _under_torchrun(rank: int, size: int) -> Launch:
    address, port = os.environ["MASTER_ADDR"].strip("[]"), _number("MASTER_PORT", 1, 65535)
    secret = _secret()
    has_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if local_size := os.environ.get("LOCAL_WORLD_SIZE"):
        is_one_host = local_size == str(size)
    else:
        # Some of Kubernetes' operators tell rank 0 "localhost", and the others its name.
        is_pod = "KUBERNETES_SERVICE_HOST" in os.environ
        is_one_host = address in ("localhost", "127.0.0.1", "::1") and not is_pod

    def open_store() -> Store:
        torch = sys.modules.get("torch.distributed")
        if has_agent or (torch and torch.is_available() and torch.is_initialized()):
            return TorchStore.at(address, port, secret, serves=rank == 0 and not has_agent)
        return BorrowedPortStore(address, port, secret, serves=rank == 0, is_one_host=is_one_host)

    return Launch(rank, size, os.environ.get("GROUP_RANK"), open_store, rank_0_serves=not has_agent)


def _place(names: launchers.Variables) -> tuple[int, int]:
    size = _number(names.size, 1, 1 << 20)
    return _number(names.rank, 0, size - 1), size


def _number(variable: str, least: int, most: int) -> int:
    text = os.environ.get(variable, "")
    if not (text.strip().isdecimal() and least <= int(text) <= most):
        raise ValueError(
            f"init: {variable}={text!r} is not valid. Set it to a number from {least} to {most}."
        )
    return int(text)
