"""Milliseconds that distribution adds to a tf.function training step: SGD, batch 32, one thread."""

from pathlib import Path

import peers


def main() -> None:
    options = peers.Launch(**vars(peers.parser(__doc__).parse_args()))
    worker = str(Path(__file__).with_name("tensorflow_step_worker.py"))
    peers.print_steps(peers.medians(["hvd", "Horovod"], options, [worker]), "Horovod")


if __name__ == "__main__":
    main()
