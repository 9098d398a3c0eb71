"""A rank's place in its job, in the variables that Horovod's scripts read, or torch's."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hvd._common import launchers

_NODE_RANK = "OMPI_COMM_WORLD_NODE_RANK"
_GLOO_HOST = (launchers.HOST, "HOROVOD_CROSS_RANK", "HOROVOD_CROSS_SIZE")

_PLACE_VARIABLES = frozenset(
    [name for launcher in (*launchers.MPIEXEC, launchers.GLOO) for name in launcher if name]
    + [_NODE_RANK, *_GLOO_HOST, *launchers.CONNECTIONS, launchers.CLAIM, launchers.TORCHRUN_ID]
    + [launchers.STORE, launchers.WORKER]
    + ["HOROVOD_ELASTIC", "HVD_ELASTIC_CHANNEL", "HVD_ELASTIC_SPARE_DIR"]
)
# Of PMIx's variables, these are the user's settings. The others come from a launcher.
_PMIX_SETTINGS = ("PMIX_MCA_", "PMIX_INSTALL_PREFIX", "PMIX_PREFIX")


def is_place_variable(name: str) -> bool:
    """Whether it describes one process's place in a job, and would mislead the ranks of another."""
    is_pmix = name.startswith("PMIX_") and not name.startswith(_PMIX_SETTINGS)
    return is_pmix or name in _PLACE_VARIABLES


def variables(size: int, gloo_placement: Sequence[tuple[str, int]]) -> dict[str, str]:
    """Open MPI's variables under any mpiexec, and Gloo's too if there is a placement for them."""
    facts = {"size": str(size)}
    for launcher in reversed(launchers.MPIEXEC):
        stated = launcher._asdict().items()
        facts |= {fact: os.environ[name] for fact, name in stated if name in os.environ}
    found = _as_named_by(launchers.OPEN_MPI, facts)
    found[_NODE_RANK] = os.environ.get(_NODE_RANK) or facts["local_rank"]
    if gloo_placement:
        hosts = [name for name, ranks in gloo_placement for _ in range(ranks)]
        host, local_rank = hosts[int(facts["rank"]) % len(hosts)], int(facts["local_rank"])
        peers = [name for name, ranks in gloo_placement if ranks > local_rank or name == host]
        found.update(zip(_GLOO_HOST, (host, str(peers.index(host)), str(len(peers))), strict=True))
        found |= _as_named_by(launchers.GLOO, facts)
    return found


def as_torchrun(own: Mapping[str, str], placement: Sequence[tuple[str, int]]) -> dict[str, str]:
    """torchrun's variables for the place that `own` gives in Open MPI's.

    TORCHELASTIC_RUN_ID is left out, since `init` would take torchrun for the launcher.
    """
    facts = {fact: own[name] for fact, name in launchers.OPEN_MPI._asdict().items()}
    groups = [index for index, (_, ranks) in enumerate(placement) for _ in range(ranks)]
    return _as_named_by(launchers.TORCHRUN, facts) | {
        "GROUP_RANK": str(groups[int(facts["rank"]) % len(groups)]),
        "GROUP_WORLD_SIZE": str(len(placement)),
        "ROLE_NAME": "default",
        "ROLE_RANK": facts["rank"],
        "ROLE_WORLD_SIZE": facts["size"],
    }


class Numbers(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int


def numbers(hosts: Sequence[str]) -> list[Numbers]:
    """Those of each rank of a job without mpiexec, given the host of each."""
    local_sizes = Counter(hosts)
    cross_sizes = Counter(rank for size in local_sizes.values() for rank in range(size))
    on_host: Counter[str] = Counter()
    on_rail: Counter[int] = Counter()
    found = []
    for rank, host in enumerate(hosts):
        local_rank = on_host[host]
        cross = on_rail[local_rank], cross_sizes[local_rank]
        found.append(Numbers(rank, len(hosts), local_rank, local_sizes[host], *cross))
        on_host[host] += 1
        on_rail[local_rank] += 1
    return found


def places(hosts: Sequence[str]) -> list[dict[str, str]]:
    """The same, as each rank's variables."""
    found = []
    for host, own in zip(hosts, numbers(hosts), strict=True):
        facts = {fact: str(getattr(own, fact)) for fact in launchers.Variables._fields}
        cross = host, str(own.cross_rank), str(own.cross_size)
        found.append(
            _as_named_by(launchers.OPEN_MPI, facts)
            | _as_named_by(launchers.GLOO, facts)
            | dict(zip(_GLOO_HOST, cross, strict=True))
            | {_NODE_RANK: facts["local_rank"]}
        )
    return found


def _as_named_by(launcher: launchers.Variables, facts: dict[str, str]) -> dict[str, str]:
    return {getattr(launcher, fact): value for fact, value in facts.items()}
