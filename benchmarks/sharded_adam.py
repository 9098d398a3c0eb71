"""A training step with sharded Adam, and the state that it keeps: batch 32, one thread a rank."""

import statistics
from pathlib import Path

import peers

LIBRARIES = [
    "shard_state=True",
    "ShardedParameterServer",
    "hvd, not sharded",
    "ZeroRedundancyOptimizer",
    "ZeroRedundancyOptimizer, bucket view",
]


def cell(values: list[float]) -> str:
    """The median of the launches, and the lowest and the highest if they differ."""
    low, middle, high = (f"{pick(values):.1f}" for pick in (min, statistics.median, max))
    return middle if low == high else f"{middle} ({low} to {high})"


def main() -> None:
    options = peers.Launch(**vars(peers.parser(__doc__).parse_args()))
    worker = str(Path(__file__).with_name("sharded_adam_worker.py"))
    rows = peers.samples(LIBRARIES, options, [worker])
    cases = list(rows[LIBRARIES[0]])
    print("| | " + " | ".join(cases) + " |\n|---|" + "---:|" * len(cases))
    for library, values in rows.items():
        print(f"| {library} | " + " | ".join(cell(values[case]) for case in cases) + " |")


if __name__ == "__main__":
    main()
