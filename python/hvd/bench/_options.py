"""The command line, which follows that of nccl-tests."""

import argparse
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from hvd._common import ALGORITHMS, GPU_SETTINGS
from hvd.bench import _nccl_tests
from hvd.bench._arguments import whole_number
from hvd.bench._arrays import DEVICES, DTYPES
from hvd.bench._parser import Parser, UsageError
from hvd.bench._workloads import COLLECTIVES, OPS

_STATISTICS = {"0": "rank0", "1": "mean", "2": "min", "3": "max"}
_LONGEST_ALARM = 2**31 - 1


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The options, with `sizes` and the `notes` for the table. Raises UsageError."""
    parser = make_parser()
    options = parser.read(argv)
    options.notes = _nccl_tests.review_idle_flags(parser, options)
    options.sizes = _sizes(options)
    options.collective = list(dict.fromkeys(options.collective))  # send,recv is one
    if options.mpi and options.device != "cpu":
        parser.error("--mpi needs --device cpu, since MPI may not take GPU memory")
    if options.gpu and options.device != "cuda":
        parser.error("--gpu needs --device cuda")
    if options.percentiles and options.per_iter_skip >= options.iters:
        parser.error(f"-K {options.per_iter_skip} leaves none of -n {options.iters} iterations")
    return options


def _sizes(options: argparse.Namespace) -> list[int]:
    first, last, factor = options.minbytes, options.maxbytes, options.stepfactor
    if last is None:
        last = max(first, 64 << 20)
    if first > last:
        raise UsageError(f"-b {first} is above -e {last}")
    if factor is None and options.stepbytes is None:
        factor = 4
    step = 1 << 20 if options.stepbytes is None else options.stepbytes
    sizes = [first]
    while sizes[-1] < last:
        # As in nccl-tests, a factor counts from 2 up, and then overrides the step.
        sizes.append(max(sizes[-1] * factor, 1) if (factor or 0) > 1 else sizes[-1] + step)
        if len(sizes) > 10_000:
            raise UsageError("that is over 10,000 sizes; take larger steps with -f or -i")
    return [each for each in sizes if each <= last]


def make_parser() -> Parser:
    parser = Parser(
        prog="hvd-bench",
        usage="%(prog)s [COLLECTIVES] [FLAGS]\n       %(prog)s links [FLAGS]",
        description="Time hvd's collectives and check their results. Start it like a training "
        "script: mpirun -n 4 hvd-bench -b 8 -e 128M -f 2. To find a slow host or link, see "
        "`hvd-bench links --help`.",
        epilog="A LIST is separated by commas, or is `all`. Sizes take the suffixes K, M and G. "
        "The exit status is 1 if an element was wrong or a rank failed, 2 for what cannot be run "
        "or saved, 124 after -T, and 128 plus the number of a signal.",
    )
    parser.add_argument(
        "collective",
        nargs="?",
        metavar="COLLECTIVES",
        type=_list_of(COLLECTIVES),
        default="allreduce",
        help=f"a LIST of {', '.join(COLLECTIVES)}, also spelled like all_reduce or all_reduce_perf "
        "(default: allreduce)",
    )
    _add_workloads(parser.add_argument_group("what is timed"))
    _add_timing(parser.add_argument_group("how it is timed"))
    _add_outputs(parser.add_argument_group("what is reported"))
    _nccl_tests.add_idle_flags(parser)
    return parser


def _add_workloads(group: argparse._ArgumentGroup) -> None:
    def add_size(*flags: str, default: int | None = None, text: str) -> None:
        group.add_argument(*flags, type=_size, default=default, metavar="SIZE", help=text)

    def add_list(
        *flags: str, what: str, choices: Collection[str], default: str | None, note: str
    ) -> None:
        text = f"{what}: {', '.join(choices)} (default: {note})"
        group.add_argument(
            *flags, type=_list_of(choices), default=default, metavar="LIST", help=text
        )

    add_size("-b", "--minbytes", default=4, text="first size (default: 4)")
    add_size("-e", "--maxbytes", text="last size (default: 64M)")
    _add_number(
        group, "-f --stepfactor", None, "factor between sizes (default: 4, unless -i is given)"
    )
    add_size(
        "-i",
        "--stepbytes",
        text="fixed step between sizes, unless -f is 2 or more (default with -f 1: 1M)",
    )
    add_list("-d", "--datatype", what="dtypes", choices=DTYPES, default="float32", note="float32")
    add_list("-o", "--op", what="reductions", choices=OPS, default="sum", note="sum")
    group.add_argument(
        "-r",
        "--root",
        type=_root,
        default=0,
        metavar="RANK",
        help="the root rank, or `all` for each in turn (default: 0)",
    )
    _add_number(group, "-u --unalign", 0, "elements by which inputs are moved off their alignment")
    add_list(
        "--algorithm", what="algorithms", choices=ALGORITHMS, default=None, note="HVD_ALGORITHM"
    )
    group.add_argument(
        "--device", choices=DEVICES, default="cpu", help="where the arrays lie (default: cpu)"
    )
    add_list("--gpu", what="GPU back ends", choices=GPU_SETTINGS, default=None, note="HVD_GPU")
    group.add_argument(
        "--mpi", action="store_true", help="also time the MPI library's own collective"
    )


def _add_timing(group: argparse._ArgumentGroup) -> None:
    _add_number(group, "-n --iters", 20, "timed iterations", least=1)
    _add_number(group, "-w --warmup_iters", 5, "warm-up iterations")
    _add_number(
        group,
        "-m --agg_iters",
        1,
        "calls in an iteration, in flight together up to 256 MiB",
        least=1,
    )
    _add_number(group, "-N --run_cycles", 1, "whole sweeps; 0 goes on until it is interrupted")
    _add_number(group, "-c --check", 1, "how often each result is checked; 0 for never")
    _add_number(
        group,
        "-T --timeout",
        0,
        "end the sweep if a row takes this many seconds; 0 for never",
        most=_LONGEST_ALARM,
    )
    _add_number(
        group,
        "-z --blocking",
        0,
        "1: wait for each call, and time a barrier with it; 2: only wait; 3: wait for each "
        "iteration, and follow it with a barrier that is not timed",
        choices=range(4),
    )
    group.add_argument(
        "-a",
        "--average",
        type=lambda text: _STATISTICS.get(text, text),
        choices=_STATISTICS.values(),
        default="mean",
        help="which of the ranks' times to report, also as 0 to 3 (default: mean)",
    )


def _add_outputs(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add(
        "--percentiles",
        action="store_true",
        help="add the median and the 99th percentile of the iterations, each taken at its slowest "
        "rank, and the rank with the highest mean",
    )
    _add_number(group, "-I --per_iter_timing", 0, "1 means --percentiles", dest="percentiles")
    _add_number(group, "-K --per_iter_skip", 0, "first iterations to leave out of the percentiles")
    _add_number(group, "-C --report_cputime", 0, "1 shows times without the last wait for the GPU")
    _add_number(group, "-S --report_timestamps", 0, "1 ends each row with the time of day")
    add("-J", "--json", "--output_file", metavar="FILE", help="write the results as JSON")
    add("--plot", metavar="FILE", help="draw the results, as .png, .svg or .pdf")
    add("--compare", metavar="FILE", help="compare the times with the JSON of an earlier run")


def _add_number(
    group: argparse._ArgumentGroup,
    flags: str,
    default: int | None,
    text: str,
    least: int = 0,
    most: int | None = None,
    **more: Any,
) -> None:
    text += "" if default is None else f" (default: {default})"
    convert = whole_number(least, most)
    group.add_argument(
        *flags.split(), type=convert, default=default, metavar="N", help=text, **more
    )


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmg]?)(?:i?b)?", text.strip().lower())
    count = float(match[1]) * 1024 ** " kmg".index(match[2] or " ") if match else None
    if count is None or 0 < count < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is no size; write one like 4096, 64K or 1.5G")
    return int(count)


def _root(text: str) -> int | None:
    """None for each rank in turn."""
    return None if text.lower() in ("all", "-1") else whole_number(0)(text)


def _list_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    def convert(text: str) -> list[str]:
        items = [_nccl_tests.own_name(item) for item in text.lower().replace(" ", "").split(",")]
        if items == ["all"]:
            return list(choices)
        if items == ["links"]:
            raise argparse.ArgumentTypeError("`links` comes first, as in: hvd-bench links -J FILE")
        for item in items:
            if item in _nccl_tests.ABSENT:
                raise argparse.ArgumentTypeError(f"no {item}: {_nccl_tests.ABSENT[item]}")
            if item not in choices:
                raise argparse.ArgumentTypeError(f"{text!r} is no list of {', '.join(choices)}")
        return items

    return convert
