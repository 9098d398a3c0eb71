"""The command line."""

import argparse
from collections.abc import Sequence

from hvd.bench._arguments import whole_number
from hvd.bench._parser import Parser

_ROUNDS = 31  # all pairs of 32 hosts
# Fewer leave a host one peer, which tells no host from a link. More near a rank's limit of peers.
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 1000


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Raises UsageError."""
    return make_parser().read(argv)


def make_parser() -> Parser:
    parser = Parser(
        prog="hvd-bench links",
        description="Measure bandwidth and latency between each pair of hosts, and name the slow "
        "hosts and links. Start it like a training script: horovodrun -np 3 -H a:1,b:1,c:1 "
        "hvd-bench links",
    )
    add = parser.add_argument
    add(
        "-J",
        "--json",
        type=_file,
        metavar="FILE",
        help="write the matrices and the findings as JSON",
    )
    add("--plot", type=_file, metavar="FILE", help="draw a heat map, as .png, .svg or .pdf")
    add("--fail-if-slow", action="store_true", help="exit with status 1 if anything is slow")
    add(
        "--slow-below",
        type=_percentage,
        default="70",
        dest="threshold",
        metavar="PERCENT",
        help="a link is slow under this share of the median bandwidth (default: %(default)s)",
    )
    add(
        "--rounds",
        type=whole_number(_FEWEST_ROUNDS, _MOST_ROUNDS),
        default=_ROUNDS,
        metavar="N",
        help="the most rounds to run, in each of which a host meets one peer. If all pairs need "
        f"more, the links are sampled (default: {_ROUNDS}, which covers {_ROUNDS + 1} hosts)",
    )
    add(
        "--seed", type=whole_number(0), default=0, metavar="N", help="picks the sample (default: 0)"
    )
    return parser


def _file(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("the file's name is empty")
    return text


def _percentage(text: str) -> float:
    number = text.removesuffix("%")
    if not number.isdecimal() or not 1 <= int(number) <= 99:
        raise argparse.ArgumentTypeError(f"{text!r} is no whole percentage from 1 to 99")
    return int(number) / 100
