"""horovodrun's command line."""

import argparse
from collections.abc import Sequence
from typing import Any

from hvd.launch._options.tuning import OPTIONS


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """The flags, with all from the first positional argument on as `command`.

    A tuning option appears, unparsed, under the name of its variable.
    """
    parser = _Parser()
    _add_basics(parser)
    _add_hosts(parser)
    _add_mpi(parser)
    _add_tuning(parser)
    _add_elastic(parser)
    # argparse would take the command's own flags for ambiguous abbreviations of ours.
    start = parser.find_command(arguments)
    flags = parser.parse_args(arguments[:start])
    flags.command = list(arguments[start:])
    if flags.command[:1] == ["--"]:
        del flags.command[0]
    return flags


class _Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(
            prog="horovodrun",
            usage="%(prog)s -np N [flags] command [arguments]",
            description="Start a command on N ranks, through MPI's launcher or else over TCP.",
        )
        self._no_effect = self.add_argument_group("accepted for Horovod's sake, with no effect")

    def add_without_effect(self, *flags: str, **options: Any) -> None:
        self._no_effect.add_argument(*flags, **options)

    def format_help(self) -> str:
        self._action_groups.sort(key=lambda group: group is self._no_effect)  # shown last
        return super().format_help()

    def find_command(self, arguments: Sequence[str]) -> int:
        """The index of the first argument that is neither a flag nor a flag's value."""
        counts = {
            flag: action.nargs if isinstance(action.nargs, int) else 1
            for action in self._actions
            for flag in action.option_strings
        }
        index = 0
        while (
            index < len(arguments) and (word := arguments[index]).startswith("-") and word != "--"
        ):
            abbreviated = (count for flag, count in counts.items() if flag.startswith(word))
            index += 1 + counts.get(word, next(abbreviated, 0))
        return index


def _add_basics(parser: _Parser) -> None:
    add = parser.add_argument
    add("-np", "--num-proc", type=int, metavar="N", help="the number of ranks")
    add("-v", "--version", action="store_true", help="print the level of Horovod's API")
    add("-cb", "--check-build", action="store_true", help="show what was found, and mend the rest")
    add("--verbose", action="store_true", help="show the launcher's command line")
    add("--config-file", metavar="PATH", help="YAML with tuning options; flags win over it")
    add("--output-filename", metavar="DIR", help="copy output to DIR/rank.N/stdout and stderr")
    add("--torch-env", action="store_true", help="give each rank torchrun's variables")
    add(
        "-prefix-timestamp",
        "--prefix-output-with-timestamp",
        action="store_true",
        dest="timestamps",
        help="start each line of output with the time",
    )


def _add_hosts(parser: _Parser) -> None:
    group = parser.add_argument_group("hosts")
    add = group.add_mutually_exclusive_group().add_argument
    add("-H", "--hosts", metavar="A:4,B:4", help="hosts and their slots (default: this host)")
    add("-hostfile", "--hostfile", metavar="PATH", help="a file with 'name slots=4' on each line")
    add("--host-discovery-script", metavar="PATH", help="prints the hosts of an elastic job")
    add = group.add_argument
    add("-p", "--ssh-port", type=int, metavar="PORT", help="the port of ssh on all hosts")
    add("-i", "--ssh-identity-file", metavar="PATH", help="the private key for ssh")
    add("--start-timeout", type=float, metavar="S", help="seconds for ranks to start (default 30)")
    add(
        "--network-interface",
        "--network-interfaces",
        action="append",
        default=[],
        dest="interfaces",
        metavar="A,B",
        help="the interfaces to use between hosts",
    )
    parser.add_without_effect("--disable-cache", action="store_true")


def _add_mpi(parser: _Parser) -> None:
    group = parser.add_argument_group("transport")
    controllers = group.add_mutually_exclusive_group()
    for name, text in (
        ("mpi", "run on MPI: the default if there is one, unless the job is elastic"),
        ("gloo", "run over TCP, which needs no MPI"),
        ("jsrun", "the same as --mpi"),
    ):
        controllers.add_argument(
            f"--{name}", action="store_const", const=name, dest="controller", help=text
        )
    add = group.add_argument
    add("--mpi-args", metavar="TEXT", help='more arguments for mpiexec, as --mpi-args="..."')
    add("--binding-args", metavar="TEXT", help="how mpiexec binds ranks to cores (default: not)")
    add("--tcp", action="store_true", help="keep NCCL off InfiniBand")


def _add_tuning(parser: _Parser) -> None:
    group = parser.add_argument_group("tuning")
    for option in OPTIONS:
        add: Any = group.add_argument if option.help else parser.add_without_effect
        flags, name = option.flags.split(), option.variable
        if option.off_flags:
            add(*flags, dest=name, action="store_const", const="1", help=option.help)
            add(*option.off_flags.split(), dest=name, action="store_const", const="0")
        else:
            add(*flags, dest=name, metavar="VALUE", help=option.help)


def _add_elastic(parser: _Parser) -> None:
    add = parser.add_argument_group("elastic jobs (with --min-np or a script)").add_argument
    add("--min-np", "--min-num-proc", type=int, metavar="N", help="fewest ranks (default: -np)")
    add("--max-np", "--max-num-proc", type=int, metavar="N", help="most ranks (default: any)")
    add("--slots-per-host", type=int, metavar="N", help="for hosts that the script gives no slots")
    add("--elastic-timeout", type=float, metavar="S", help="the wait for hosts (default 600)")
    add("--reset-limit", type=int, metavar="N", help="most resets (default: no limit)")
    add(
        "--blacklist-cooldown-range",
        type=float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="seconds until a failed host is tried again (default: never)",
    )
