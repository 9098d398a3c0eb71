"""horovodrun's command line."""

import argparse
from collections.abc import Sequence

from hvd.launch._options.tuning import OPTIONS, Option, full_name


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """The flags, with all from the first positional argument on as `command`.

    A tuning option appears, unparsed, under the name of its variable.
    """
    parser = make_parser()
    # argparse would take the command's own flags for ambiguous abbreviations of ours.
    start = _find_command(parser, arguments)
    flags = parser.parse_args(arguments[:start])
    flags.command = list(arguments[start:])
    if flags.command[:1] == ["--"]:
        del flags.command[0]
    return flags


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="horovodrun",
        usage="%(prog)s -np N [flags] command [arguments]",
        description="Start a command on N ranks, through MPI's launcher or else over TCP. "
        "Everything from the first positional argument on is the command, which no shell reads.",
    )
    _add_basics(parser)
    _add_hosts(parser.add_argument_group("hosts"))
    _add_transport(parser.add_argument_group("transport"))
    _add_elastic(parser.add_argument_group("elastic jobs (with --min-np or a discovery script)"))
    tuning = parser.add_argument_group(
        "settings",
        "In brackets are each one's key in --config-file, and the variable that it sets.",
    )
    ignored = parser.add_argument_group("accepted for Horovod's sake, with no effect")
    ignored.add_argument("--disable-cache", action="store_true", help="the launcher caches nothing")
    for option in OPTIONS:
        _add_option(tuning if option.has_effect else ignored, option)
    return parser


def _find_command(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    """The index of the first argument that is neither a flag nor a flag's value."""
    counts = {
        flag: action.nargs if isinstance(action.nargs, int) else 1
        for action in parser._actions
        for flag in action.option_strings
    }
    index = 0
    while index < len(arguments) and (word := arguments[index]).startswith("-") and word != "--":
        abbreviated = (count for flag, count in counts.items() if flag.startswith(word))
        index += 1 + counts.get(word, next(abbreviated, 0))
    return index


def _add_basics(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-np",
        "--num-proc",
        type=int,
        metavar="N",
        help="the number of ranks. Under LSF the default is all slots, except on IBM's CSM "
        "clusters, where N ranks are spread evenly over the compute nodes",
    )
    add("-v", "--version", action="store_true", help="print the version of Horovod's API")
    add("-cb", "--check-build", action="store_true", help="show what was found, and what to mend")
    add("--verbose", action="store_true", help="show the transport, and the commands that are run")
    add(
        "--config-file",
        metavar="PATH",
        help="YAML with the settings below, and with `controller: mpi` or `gloo`. Flags win over "
        "it, and an unknown key draws a warning",
    )
    add("--output-filename", metavar="DIR", help="copy output to DIR/rank.N/stdout and stderr")
    add(
        "--torch-env",
        action="store_true",
        help="give each rank torchrun's variables, but not OMP_NUM_THREADS or TORCHELASTIC_RUN_ID. "
        "Unless they are set, MASTER_ADDR is rank 0's host, and MASTER_PORT is a port from 20000 "
        "to 29399 that is free on this host",
    )
    add(
        "-prefix-timestamp",
        "--prefix-output-with-timestamp",
        action="store_true",
        dest="timestamps",
        help="start each line of output with the time",
    )


def _add_hosts(group: argparse._ArgumentGroup) -> None:
    add = group.add_mutually_exclusive_group().add_argument
    add(
        "-H",
        "--hosts",
        metavar="A:4,B:4",
        help="hosts and their slots (default: LSF's allocation, or else this host)",
    )
    add(
        "-hostfile",
        "--hostfile",
        metavar="PATH",
        help="a UTF-8 file with 'name slots=4', 'name:4' or 'name' on each line",
    )
    add(
        "--host-discovery-script",
        metavar="PATH",
        help="a command that prints an elastic job's hosts, with 'name:4' on each line",
    )
    add = group.add_argument
    add("-p", "--ssh-port", type=int, metavar="PORT", help="the port of ssh on all hosts")
    add("-i", "--ssh-identity-file", metavar="PATH", help="the private key for ssh")
    add(
        "--start-timeout",
        type=float,
        metavar="S",
        help="seconds for ranks on other hosts to start (default: HOROVOD_START_TIMEOUT, or 30)",
    )
    add(
        "--network-interface",
        "--network-interfaces",
        action="append",
        default=[],
        dest="interfaces",
        metavar="A,B",
        help="the interfaces for the TCP traffic of hvd, MPI and NCCL; may be repeated",
    )


def _add_transport(group: argparse._ArgumentGroup) -> None:
    controllers = group.add_mutually_exclusive_group()
    for name, text in (
        (
            "mpi",
            "run on MPI, or fail. MPI is the default where there is one, but for an elastic job "
            "only with --mpi-args or --binding-args",
        ),
        ("gloo", "run over TCP, which needs no MPI"),
        ("jsrun", "the same as --mpi"),
    ):
        controllers.add_argument(
            f"--{name}", action="store_const", const=name, dest="controller", help=text
        )
    add = group.add_argument
    add("--mpi-args", metavar="TEXT", help='more arguments for mpiexec, as --mpi-args="..."')
    add(
        "--binding-args",
        metavar="TEXT",
        help="arguments with which mpiexec binds ranks to cores; by default only Intel MPI does",
    )
    add("--tcp", action="store_true", help="keep NCCL off InfiniBand")


def _add_elastic(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--min-np", "--min-num-proc", type=int, metavar="N", help="fewest ranks (default: -np)")
    add("--max-np", "--max-num-proc", type=int, metavar="N", help="most ranks (default: any)")
    add(
        "--slots-per-host",
        type=int,
        metavar="N",
        help="the slots of a host that the script lists without any (default: 1)",
    )
    add(
        "--elastic-timeout",
        type=float,
        metavar="S",
        help="seconds to wait for enough hosts, or for a rank that is late for a reset (default: "
        "HOROVOD_ELASTIC_TIMEOUT, or 600)",
    )
    add("--reset-limit", type=int, metavar="N", help="most resets (default: no limit)")
    add(
        "--blacklist-cooldown-range",
        type=float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="try a failed host again after LOW seconds, doubled with each failure up to HIGH "
        "(default: never)",
    )


def _add_option(group: argparse._ArgumentGroup, option: Option) -> None:
    add, flags, name = group.add_argument, option.flags.split(), option.variable
    names = f"{option.key}, {full_name(name)}" if option.has_effect else option.key
    text = f"{option.help} [{names}]"
    if option.off_flags:
        add(*flags, dest=name, action="store_const", const="1", help=text)
        off = option.off_flags.split()
        add(*off, dest=name, action="store_const", const="0", help=f"the opposite of {flags[0]}")
    else:
        add(*flags, dest=name, metavar="VALUE", help=text)
