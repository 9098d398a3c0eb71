"""What a rank takes along to another host, and ssh to take it there."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from hvd.launch import _rank
from hvd.launch._spec import JobSpec, interface_variables

# As with Horovod, these stay on this host; so do names that Open MPI cannot forward.
KEPT_BACK = re.compile(r"BASH_FUNC_.*|OLDPWD|.*CUDA_VISIBLE_DEVICES|HOROVOD_SECRET_KEY|.*\W.*|")


def environment(job: JobSpec) -> dict[str, str]:
    """The variables that all ranks of `job` get."""
    env = {name: value for name, value in os.environ.items() if not _rank.is_place_variable(name)}
    # Into a pipe, Python would hold back a rank's output, and lose it if the job were ended.
    return {"PYTHONUNBUFFERED": "1", **env, **job.variables, **interface_variables(job.interfaces)}


def ssh_options(job: JobSpec) -> dict[str, str]:
    """The port and key that the user gave, as ssh's flags with their values."""
    options = {}
    if job.ssh_port is not None:
        if not 0 < job.ssh_port < 1 << 16:
            raise ValueError(f"the ssh port is {job.ssh_port}. Give one from 1 to 65535.")
        options["-p"] = str(job.ssh_port)
    if job.ssh_identity_file is not None:
        key = Path(job.ssh_identity_file).expanduser().absolute()
        if not key.is_file():
            raise ValueError(f"the ssh identity file {key} does not exist. Check the path.")
        options["-i"] = str(key)
    return options


def through_ssh(job: JobSpec, host: str, command: Sequence[str]) -> list[str]:
    """`command` on `host`, with no question asked, and no terminal to alter its bytes."""
    options = [word for option in ssh_options(job).items() for word in option]
    return ["ssh", "-T", "-o", "BatchMode=yes", *options, host, f"exec {shlex.join(command)}"]
