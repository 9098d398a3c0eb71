"""The launcher's end of the channel to a job's ranks."""

from contextlib import AbstractContextManager

from hvd import _bootstrap
from hvd._bootstrap import network
from hvd.launch._spec import JobSpec


def serving(job: JobSpec, answer: _bootstrap.Answer) -> AbstractContextManager[str]:
    """Answer the ranks of `job`. A port is opened only if some are on other hosts."""
    remote = next((host.name for host in job.placement if not host.is_local), None)
    addresses = network.addresses_for(remote, job.interfaces) if remote else []
    return _bootstrap.serving(answer, addresses, job.start_seconds)
