"""The command line, which follows that of nccl-tests."""

import argparse
import importlib.util
from collections.abc import Callable, Sequence

from hvd._common import ALGORITHMS, GPU_SETTINGS
from hvd.bench._arguments import at_least, size
from hvd.bench._arrays import DEVICES, DTYPES
from hvd.bench._workloads import COLLECTIVES, OPS

_NCCL_DTYPES = {"half": "float16", "float": "float32", "double": "float64"}
_STATISTICS = {"0": "rank0", "1": "mean", "2": "min", "3": "max"}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """The options, with `sizes` worked out. Exits with a message if they are wrong."""
    parser = _parser()
    options = parser.parse_args(argv)
    if options.maxbytes is None:
        options.maxbytes = max(options.minbytes, 64 << 20)
    if options.minbytes > options.maxbytes:
        parser.error(f"-b {options.minbytes} is above -e {options.maxbytes}")
    if options.mpi and options.device != "cpu":
        parser.error("--mpi needs --device cpu, since MPI may not take GPU memory")
    if options.gpu and options.device != "cuda":
        parser.error("--gpu needs --device cuda")
    for needed, module, extra in [
        (options.plot, "matplotlib", "plot"),
        ("bfloat16" in options.datatype, "torch", "torch"),
    ]:
        if needed and importlib.util.find_spec(module) is None:
            parser.error(f"that needs {module}, which hvd's `{extra}` extra installs")
    options.sizes = [options.minbytes]
    while (following := _next_size(options.sizes[-1], options)) <= options.maxbytes:
        options.sizes.append(following)
        if len(options.sizes) > 10_000:
            parser.error("that is over 10,000 sizes; take larger steps")
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hvd-bench",
        description="Time hvd's collectives and check their results. Start it like a training "
        "script: mpirun -n 4 hvd-bench -b 8 -e 128M -f 2",
        epilog="A LIST is separated by commas, or is `all`. Sizes take the suffixes K, M and G. "
        "To find a slow host or link, see `hvd-bench links --help`.",
    )
    add = parser.add_argument

    def add_list(*flags: str, choices: Sequence[str], default: str | None, note: str) -> None:
        text = f"of {', '.join(choices)} (default: {note})"
        add(*flags, type=_list_of(choices), default=default, metavar="LIST", help=text)

    add(
        "collective",
        nargs="?",
        type=_list_of(COLLECTIVES),
        default="allreduce",
        help=f"a LIST of {', '.join(COLLECTIVES)} (default: allreduce)",
    )
    add("-b", "--minbytes", type=size, default=4, metavar="SIZE", help="first size (default: 4)")
    add("-e", "--maxbytes", type=size, metavar="SIZE", help="last size (default: 64M)")
    steps = parser.add_mutually_exclusive_group().add_argument
    steps(
        "-f",
        "--stepfactor",
        type=at_least(2),
        default=4,
        metavar="N",
        help="factor between sizes (default: 4)",
    )
    steps("-i", "--stepbytes", type=size, metavar="SIZE", help="fixed step between sizes")
    add(
        "-n",
        "--iters",
        type=at_least(1),
        default=20,
        metavar="N",
        help="timed calls (default: 20)",
    )
    add(
        "-w",
        "--warmup_iters",
        type=at_least(0),
        default=5,
        metavar="N",
        help="calls before those (default: 5)",
    )
    add_list("-d", "--datatype", choices=DTYPES, default="float32", note="float32")
    add_list("-o", "--op", choices=list(OPS), default="sum", note="sum")
    add(
        "-r",
        "--root",
        type=at_least(0),
        default=0,
        metavar="RANK",
        help="of broadcast (default: 0)",
    )
    add(
        "-c",
        "--check",
        type=at_least(0),
        default=1,
        metavar="N",
        help="0 skips counting wrong elements",
    )
    add(
        "-a",
        "--average",
        type=lambda text: _STATISTICS.get(text, text),
        choices=_STATISTICS.values(),
        default="mean",
        help="which of the ranks' times to report, also as 0 to 3 (default: mean)",
    )
    add_list("--algorithm", choices=ALGORITHMS, default=None, note="HVD_ALGORITHM")
    add("--device", choices=DEVICES, default="cpu", help="where the arrays lie (default: cpu)")
    add_list("--gpu", choices=GPU_SETTINGS, default=None, note="HVD_GPU")
    add("--mpi", action="store_true", help="also time the MPI library's own collective")
    add("-J", "--json", "--output_file", metavar="FILE", help="write the results as JSON")
    add("--plot", metavar="FILE", help="draw them, in the format that the suffix names")
    return parser


def _next_size(size: int, options: argparse.Namespace) -> int:
    return int(size + options.stepbytes if options.stepbytes else size * options.stepfactor)


def _list_of(choices: Sequence[str]) -> Callable[[str], list[str]]:
    def convert(text: str) -> list[str]:
        items = [_NCCL_DTYPES.get(item, item) for item in text.lower().replace(" ", "").split(",")]
        if items == ["all"]:
            return list(choices)
        if not set(items) <= set(choices):
            raise argparse.ArgumentTypeError(f"{text!r} is no list of {', '.join(choices)}")
        return items

    return convert
