"""All that `init` asks of a way to find the other ranks. Each way is a file beside this one."""

from collections.abc import Hashable
from typing import Any, Protocol

from hvd import _core


class Bootstrap(Protocol):
    """The ranks of one world, once they have found each other. Its methods are collective."""

    rank: int
    size: int
    host: Hashable  # equal on the ranks that may be able to share memory
    outlives_peers: bool  # whether a world can be freed though some rank was lost

    def allgather(self, value: object) -> list[Any]:
        """Every rank's picklable `value`. It serves until the world has collectives of its own."""

    def transport(self) -> _core.Transport:
        """The world's own: no other's messages can reach it."""

    def again(self) -> "Bootstrap":
        """Another among the same ranks, for the world that follows this one."""

    def close(self) -> None:
        """Free the transport. Unless it `outlives_peers`, all have left, and heard it all."""
