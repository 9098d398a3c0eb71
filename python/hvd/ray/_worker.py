"""The actor that is one rank."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import ray

from hvd import _bootstrap, _executors, _runtime
from hvd._bootstrap import network


class Site(NamedTuple):
    node: str  # Ray's id, since host names may repeat
    address: str
    gpus: list[str]


class BaseHorovodWorker:
    """The actor that `RayExecutor` makes for each rank. Only the executor calls its methods."""

    def __init__(self) -> None:
        self.executable: Any = None
        self._rank: int | None = None
        self._store = contextlib.ExitStack()

    def __repr__(self) -> str:
        """Ray puts this above the traceback of each exception that leaves the actor."""
        return type(self).__name__ + ("" if self._rank is None else f"(rank {self._rank})")

    def site(self) -> Site:
        """Where this actor runs."""
        node = ray.get_runtime_context().get_node_id()
        return Site(node, ray.util.get_node_ip_address(), [str(gpu) for gpu in ray.get_gpu_ids()])

    def serve_store(self, far: str | None, interfaces: Sequence[str], seconds: float) -> str:
        """Keep the job's store, and return its invitation. `far` is another node, if there is one.

        The driver cannot keep it: under Ray Client, no worker can connect to the driver.
        """
        addresses = network.addresses_for(far, interfaces) if far else []
        store = _bootstrap.serving(_bootstrap.Table().answer, addresses, seconds)
        return self._store.enter_context(store)

    def take_place(self, rank: int, variables: Mapping[str, str]) -> None:
        """Set the variables from which `init` learns its rank."""
        self._rank = rank
        for name in _executors.outer_places(os.environ):
            del os.environ[name]
        os.environ.update(variables)

    def build(self, make: Callable[[], Any]) -> None:
        """Keep the result of `make()` as `executable`."""
        self.executable = make()

    def call(self, function: Callable[[], Any]) -> Any:
        """Return `function()`."""
        return function()

    def execute(self, function: Callable[[Any], Any]) -> Any:
        """Return `function(executable)`."""
        return function(self.executable)

    def leave(self) -> None:
        """Complete the timeline and the report, since Ray runs no exit handler in an actor."""
        _runtime.leave_for_good()
