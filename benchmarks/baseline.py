"""compare.py's tables with `--baseline`: this build of hvd against another, on the same cases."""

import statistics
from dataclasses import replace

import on_one_host as cases
import paired
import tensorflow_step
from between_hosts import on_hosts
from peers import BASELINE, BOUNDS, Launch, print_table, samples

WORKER = str(cases.HERE / "collectives_worker.py")


def compare(launch: Launch, library: str, command: list[str], title: str = "") -> None:
    """Each build's median, and its range over the launches, which shows the noise."""
    found = samples([library, library + BASELINE], launch, command)
    table = {}
    for case, ours in found[library].items():
        if case.endswith(BOUNDS):
            continue
        theirs = found[library + BASELINE][case]
        row = table[f"{title or library}, {case}"] = {}
        for build, values in ("This", ours), ("Baseline", theirs):
            row |= {build: statistics.median(values), f"{build}, least": min(values)}
            row[f"{build}, most"] = max(values)
        row["This / baseline"] = row["This"] / row["Baseline"]
    print_table(table)


def allreduce(launch: Launch) -> None:
    for library in "hvd", "hvd on torch":
        compare(launch, library, [WORKER, *cases.ALLREDUCES.values()])


def others(launch: Launch) -> None:
    compare(launch, "hvd", [WORKER, *cases.OTHERS.values()])


def dtypes(launch: Launch) -> None:
    compare(launch, "hvd on torch", [WORKER, *cases.DTYPES.values()])


def many(launch: Launch) -> None:
    compare(launch, "hvd on torch", [WORKER, *cases.MANY.values()])


def crowded(launch: Launch) -> None:
    command = [WORKER, *(f"allreduce:{size}" for size in cases.CROWDED_SIZES)]
    for ranks in cases.CROWDED_RANKS:
        compare(replace(launch, ranks=ranks), "hvd", command, f"{ranks} ranks")


def training(launch: Launch) -> None:
    command = [str(cases.HERE / "training_worker.py"), *cases.MODELS]
    compare(replace(launch, steady_heap=True), "hvd", command)
    command = [tensorflow_step.WORKER, str(paired.SECONDS), *tensorflow_step.CASES]
    compare(replace(launch, steady_heap=True), "hvd", command, "TensorFlow")


def bandwidth(launch: Launch) -> None:
    command = [WORKER, *(f"allreduce:{size}" for size in (4, cases.MIB, 32 * cases.MIB))]
    compare(on_hosts(launch, 3), "hvd", command, "3 hosts")


SECTIONS = {
    section.__name__: section
    for section in (allreduce, others, dtypes, many, crowded, training, bandwidth)
}
