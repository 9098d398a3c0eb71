"""A process that is a job on its own, where there is no MPI."""

from collections.abc import Hashable
from typing import Any

from hvd import _core


class SingleBootstrap:
    rank = 0
    size = 1
    host: Hashable = 0
    outlives_peers = False

    def allgather(self, value: object) -> list[Any]:
        return [value]

    def transport(self) -> _core.Transport:
        return _core.single_transport()

    def again(self) -> "SingleBootstrap":
        return self

    def close(self) -> None:
        pass
