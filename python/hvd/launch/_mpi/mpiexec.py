"""A job in the words of each family's launcher.

Our choices go in as defaults for environment variables, so that the user's own variables and
--mpi-args win. On a command line, launchers refuse to be told a thing twice.
"""

import os
import re
import socket
from dataclasses import dataclass, replace
from pathlib import Path

from hvd._bootstrap import network
from hvd.launch import _shell
from hvd.launch._mpi.installation import Family, Installation, open_mpi_setting
from hvd.launch._spec import GLOO_TAG, JobSpec

_LOOPBACK = ("localhost", "127.0.0.1")
_DIVERSION = re.compile(r"--?(outfile|errfile|output|xml|merge-stderr)")


@dataclass
class Invocation:
    """A launcher's command line up to the ranks' own, and its environment."""

    arguments: list[str]
    env: dict[str, str]

    def prefer(self, **defaults: str) -> None:
        self.env = defaults | self.env


def as_placed(job: JobSpec, mpi: Installation) -> JobSpec:
    """`job` with its hosts in the order that they fill: Open MPI 4 always starts with this one."""
    if mpi.library.family is Family.OPEN_MPI and mpi.library.version[0] < 5:
        return replace(job, hosts=sorted(job.hosts, key=lambda host: not host.is_local))
    return job


def diverts_output(job: JobSpec) -> bool:
    """Whether the user has told the launcher where to put the ranks' output, or in what form."""
    return any(map(_DIVERSION.match, job.mpi_arguments))


def output_tag(job: JobSpec, mpi: Installation) -> str:
    """What Horovod's users see before each line, as a format with a `rank` and a `stream`."""
    if job.first_size:
        return GLOO_TAG
    if mpi.library.family is Family.OPEN_MPI:
        return "[1,{rank}]<{stream}>:" + (" " if mpi.library.version[0] >= 5 else "")
    return "[{rank}] "


def invocation(job: JobSpec, mpi: Installation, scratch: Path) -> Invocation:
    """How to start `job`. Files that the launcher needs go in the folder `scratch`."""
    if bare := next((host.name for host in job.hosts if ":" in host.name), None):
        raise ValueError(f"mpiexec takes no IPv6 address, such as {bare}. Give a name, or --gloo.")
    call = Invocation([str(mpi.launcher), "-n", str(job.size)], _shell.environment(job))
    ssh_options = _ssh_options(job, scratch)
    if mpi.library.family is Family.OPEN_MPI:
        _for_open_mpi(call, job, mpi, ssh_options)
    else:
        _for_hydra(call, job, scratch)
        if mpi.library.family is Family.INTEL:
            _for_intel(call, job, ssh_options)
        else:
            _extend(call, "HYDRA_LAUNCHER_EXTRA_ARGS", ssh_options)
    call.arguments += [*job.binding_arguments, *job.mpi_arguments]
    return call


def _ssh_options(job: JobSpec, scratch: Path) -> str:
    options = _shell.ssh_options(job)
    if re.search(r"[^\w./-]", options.get("-i", "")):  # launchers split these, and know no quotes
        (scratch / "identity").symlink_to(options["-i"])
        options["-i"] = str(scratch / "identity")
    return " ".join(f"{flag} {value}" for flag, value in options.items())


def _extend(call: Invocation, variable: str, words: str) -> None:
    if words:
        call.env[variable] = f"{words} {call.env.get(variable, '')}".strip()


def _for_open_mpi(call: Invocation, job: JobSpec, mpi: Installation, ssh_options: str) -> None:
    # Open MPI 5 moved its launcher to a project of its own, which renamed the parameters.
    if mpi.library.version[0] >= 5:
        ssh = "PRTE_MCA_plm_ssh"
        unbound = {
            "PRTE_MCA_hwloc_default_binding_policy": "none",
            "PRTE_MCA_rmaps_default_mapping_policy": "slot:oversubscribe",
        }
    else:
        ssh = "OMPI_MCA_plm_rsh"
        unbound = {
            "OMPI_MCA_hwloc_base_binding_policy": "none",
            "OMPI_MCA_rmaps_base_mapping_policy": "slot:oversubscribe",
        }
    hosts = ",".join(f"{host.name}:{host.slots}" for host in job.hosts)
    call.arguments += ["--allow-run-as-root", "-H", hosts]
    if not job.binding_arguments:
        call.prefer(**unbound)
    if job.placement[0].slots > len(os.sched_getaffinity(0)):
        call.prefer(OMPI_MCA_mpi_yield_when_idle="1")
    _extend(call, f"{ssh}_args", ssh_options)
    # Past 64 hosts it would have workers call ssh, though often only this host has a key.
    call.prefer(**{f"{ssh}_no_tree_spawn": "1"})
    if job.interfaces and not any("btl_tcp_if_" in word for word in job.mpi_arguments):
        _choose_open_mpi_interfaces(call, job, mpi)
    for name in sorted(call.env):
        if not _shell.KEPT_BACK.fullmatch(name):
            call.arguments += ["-x", name]


def _choose_open_mpi_interfaces(call: Invocation, job: JobSpec, mpi: Installation) -> None:
    """Open MPI drops TCP if it is given both lists, so where the site has set one, replace that."""
    excluded = open_mpi_setting(mpi, "btl", "tcp", "if_exclude")
    if excluded is None:
        call.env["OMPI_MCA_btl_tcp_if_include"] = ",".join(job.interfaces)
    else:
        others = dict.fromkeys([*excluded.split(","), *network.addresses()])
        unwanted = [name for name in others if name and name not in job.interfaces]
        call.env["OMPI_MCA_btl_tcp_if_exclude"] = ",".join(unwanted)


def _for_hydra(call: Invocation, job: JobSpec, scratch: Path) -> None:
    """Hydra, the launcher of MPICH and Intel MPI, forwards the whole environment unasked."""
    machines = scratch / "hosts"
    # It tells other hosts to call back at the name that this one has in the list.
    aliases = {} if job.is_local else dict.fromkeys(_LOOPBACK, socket.gethostname())
    machines.write_text("".join(f"{aliases.get(n, n)}:{slots}\n" for n, slots in job.hosts))
    call.arguments += ["-machinefile", str(machines)]
    # In a scheduler's job it would go through srun or the like, which knows no localhost and
    # gives ssh's options other meanings.
    if job.is_local:
        call.prefer(HYDRA_LAUNCHER="fork")
    elif job.ssh_port is not None or job.ssh_identity_file is not None:
        call.prefer(HYDRA_LAUNCHER="ssh", I_MPI_HYDRA_BOOTSTRAP="ssh")
    if job.interfaces and not job.is_local:
        # It takes one interface, and its libraries choose theirs apart from it.
        own = network.addresses()
        interface = next((name for name in job.interfaces if name in own), job.interfaces[0])
        call.prefer(
            HYDRA_IFACE=interface,
            I_MPI_HYDRA_IFACE=interface,
            FI_TCP_IFACE=interface,
            FI_SOCKETS_IFACE=interface,
        )
        if not any(Path("/sys/class/infiniband").glob("*")):  # which this would shut out
            call.prefer(UCX_NET_DEVICES=",".join(job.interfaces))


def _for_intel(call: Invocation, job: JobSpec, ssh_options: str) -> None:
    _extend(call, "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS", ssh_options)
    call.prefer(I_MPI_HYDRA_BRANCH_COUNT="0")  # often only this host has a key
    if job.is_local:
        call.prefer(I_MPI_FABRICS="shm")  # needs no network library
