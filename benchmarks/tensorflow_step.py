"""Milliseconds that distribution adds to a TensorFlow or Keras step: SGD, batch 32, one thread."""

from pathlib import Path

import paired
import peers

WORKER = str(Path(__file__).with_name("tensorflow_step_worker.py"))
CASES = [
    f"{style}, {model}"
    for style in ("Tape", "Keras")
    for model in ("100 x Dense(64)", "4 x Dense(2048)")
]


def main() -> None:
    parser = peers.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--seconds", type=float, default=paired.SECONDS, help="for each case")
    options = parser.parse_args()
    launch = peers.Launch(options.peers, options.ranks, options.runs, steady_heap=True)
    table = peers.medians(["hvd", "Horovod"], launch, [WORKER, str(options.seconds), *options.only])
    peers.print_steps(table, "Horovod")


if __name__ == "__main__":
    main()
