"""`horovodrun` and `hvdrun`."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from hvd._compat import API_VERSION, find_conflict
from hvd.launch import _doctor, _hosts, _spec, _transport
from hvd.launch._elastic import Elasticity, describe, supervisor
from hvd.launch._job import Outcome, Source, monitor, signals
from hvd.launch._messages import say
from hvd.launch._options import config, parse, tuning

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command line, by default this process's. Returns on success, and otherwise exits."""
    _open_closed_streams()
    flags = parse(sys.argv[1:] if arguments is None else arguments)
    try:
        if flags.version or flags.check_build:
            print(API_VERSION if flags.version else _doctor.report())
            return
        with signals.handled(signals.Interrupter()):
            outcome = _run(*_describe(flags))
    except KeyboardInterrupt:
        _die_of(signal.SIGINT)
    except signals.Interrupted as interruption:
        _die_of(interruption.number)
    except BrokenPipeError:
        _die_of(signal.SIGPIPE)  # as any command does when its reader has left
    except (ValueError, RuntimeError, OSError) as error:
        say(f"error: {error}")
        sys.exit(1)
    if outcome.cause:
        say(outcome.cause)
    if outcome.signal is not None:
        _die_of(outcome.signal)
    if outcome.status != 0:
        sys.exit(outcome.status)
    if outcome.has_lost_output:
        say("error: the job succeeded, but some of its output could not be written.")
        sys.exit(1)


def _open_closed_streams() -> None:
    """Or the first pipes that we open would take their numbers."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def _run(job: _spec.JobSpec, elasticity: Elasticity | None) -> Outcome:
    if conflict := find_conflict():
        say(conflict)
    mpi = _transport.choose(job, elasticity is not None, sys.executable)
    source = Source(may_rewind=elasticity is not None)
    if elasticity is None:
        return monitor.run(job, mpi, owns_process=True, source=source)
    return supervisor.run(job, elasticity, mpi, owns_process=True, source=source)


def _die_of(number: int) -> NoReturn:
    """Unlike exiting, this also stops the shell loop that started us."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    sys.exit(128 + number)  # a container's first process is immune


def _describe(flags: argparse.Namespace) -> tuple[_spec.JobSpec, Elasticity | None]:
    """The job that parsed flags ask for. Raises ValueError if they make no sense."""
    values = config.read(flags.config_file) if flags.config_file is not None else {}
    configured = values.pop(config.CONTROLLER, None)
    controller = flags.controller or configured
    variables = tuning.variables(values | _tuning_values(flags))
    if flags.tcp:
        variables["NCCL_IB_DISABLE"] = "1"
    elasticity = describe(
        flags.num_proc,
        flags.min_np,
        flags.max_np,
        listed=flags.hosts,
        hostfile=flags.hostfile,
        script=flags.host_discovery_script,
        slots_per_host=flags.slots_per_host,
        reset_limit=flags.reset_limit,
        cooldown=flags.blacklist_cooldown_range,
        wait_seconds=flags.elastic_timeout,
        variables=variables,
    )
    if elasticity is None:
        size, hosts = _hosts.choose(flags.num_proc, flags.hosts, flags.hostfile)
    elif flags.torch_env:
        raise ValueError(
            "--torch-env gives ranks fixed numbers, and those of an elastic job change. Leave it "
            "out, or start the job with torchrun, which restarts torch.distributed."
        )
    else:
        size, hosts = elasticity.first, list(elasticity.hosts)
    if not flags.command:
        raise ValueError("no command was given. Try: horovodrun -np 2 python train.py")
    job = _spec.JobSpec(
        command=flags.command,
        size=size,
        hosts=hosts,
        start_seconds=_spec.start_seconds(flags.start_timeout),
        variables=variables,
        controller=controller,
        interfaces=_spec.interface_names(flags.interfaces),
        ssh_port=flags.ssh_port,
        ssh_identity_file=flags.ssh_identity_file,
        mpi_arguments=_spec.split_arguments("--mpi-args", flags.mpi_args),
        binding_arguments=_spec.split_arguments("--binding-args", flags.binding_args),
        output_folder=flags.output_filename,
        timestamps=flags.timestamps,
        verbose=flags.verbose,
        torch_env=flags.torch_env,
    )
    return job, elasticity


def _tuning_values(flags: argparse.Namespace) -> dict[str, str]:
    values = {}
    for option in tuning.OPTIONS:
        if (text := getattr(flags, option.variable)) is not None:
            try:
                values[option.variable] = text if option.off_flags else option.parse(text)
            except ValueError as error:
                raise ValueError(f"{option.flags} {error}") from None
    return values
