"""From the hosts on which an engine has put its workers to their ranks and variables."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hvd._common import launchers
from hvd.launch._rank import is_place_variable, numbers


class Place(NamedTuple):
    host: str
    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int

    def variables(self, invitation: str) -> dict[str, str]:
        """All that `init` needs, and what Horovod's scripts read."""
        facts = {f"HOROVOD_{fact.upper()}": str(getattr(self, fact)) for fact in self._fields[1:]}
        gloo = dict.fromkeys(["HOROVOD_CONTROLLER", "HOROVOD_CPU_OPERATIONS"], "gloo")
        return facts | gloo | {launchers.HOST: self.host, launchers.STORE: invitation}


def assign(hosts: Sequence[str]) -> list[Place]:
    """A place for each worker, given its host. The first gets rank 0; a host's are consecutive."""
    workers_on: dict[str, list[int]] = {}
    for worker, host in enumerate(hosts):
        workers_on.setdefault(host, []).append(worker)
    ranked = [worker for workers in workers_on.values() for worker in workers]
    numbered = zip(ranked, numbers([hosts[worker] for worker in ranked]), strict=True)
    places = {worker: Place(hosts[worker], *own) for worker, own in numbered}
    return [places[worker] for worker in range(len(hosts))]


def outer_places(names: Iterable[str]) -> list[str]:
    """The variables that would mislead `init`: a cluster's daemons may have had a launcher too."""
    return [name for name in names if is_place_variable(name)]
