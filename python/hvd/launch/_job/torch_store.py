"""For --torch-env: where rank 0 is to serve torch's store."""

import contextlib
import os
import random
from dataclasses import replace

from hvd._bootstrap import network
from hvd.launch._spec import JobSpec

# Below the ports that the kernel hands out, or a connection might take ours before rank 0 has; and
# below torchrun's defaults.
_PORTS = range(20000, 29400)
_TRIES = 100


def announce(job: JobSpec) -> JobSpec:
    """`job`, with the store's place among its variables if it asks for torchrun's."""
    if not job.torch_env:
        return job
    variables = {
        "MASTER_ADDR": os.environ.get("MASTER_ADDR") or _address(job),
        "MASTER_PORT": os.environ.get("MASTER_PORT") or str(_free_port()),
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # if inherited, nobody would serve
    }
    return replace(job, variables={**job.variables, **variables})


def _address(job: JobSpec) -> str:
    if job.is_local:
        return network.LOOPBACK
    if not (first := job.placement[0]).is_local:
        return first.name
    other = next(host.name for host in job.placement if not host.is_local)
    return next(iter(network.addresses_for(other, job.interfaces)), first.name)


def _free_port() -> int:
    """Free on this host. On another, that is only likely."""
    for port in random.SystemRandom().sample(_PORTS, _TRIES):
        with contextlib.suppress(OSError), network.listen(network.LOOPBACK, port):
            return port
    raise RuntimeError(f"--torch-env found no free port in {_TRIES} tries. Set MASTER_PORT.")
