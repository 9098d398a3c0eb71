"""compare.py's tables for the ranks of one host."""

from dataclasses import replace
from pathlib import Path

import plots
from peers import Launch, Table, medians, print_steps, print_table, run, size_text

HERE = Path(__file__).parent
PEERS = ["Horovod", "Gloo", "MPICH", "Open MPI", "Intel MPI"]
KIB, MIB = 1 << 10, 1 << 20
# Odd sizes between the round ones would show a hole.
SIZES = [4, 256, 4 * KIB, 4100, 20_000, 64 * KIB, 300_004, MIB, 5_000_004, 16 * MIB, 256 * MIB]
KINDS = ["allgather", "broadcast", "reducescatter", "alltoall"]
CROWDED_RANKS, CROWDED_SIZES = (4, 8), (4, 16 * MIB)
MODELS = ["100 x Linear(64, 64)", "4 x Linear(2048, 2048)", "ResNet-18", "Transformer"]

# From a column's title to the worker's name for its case.
ALLREDUCES = {size_text(size): f"allreduce:{size}" for size in SIZES}
OTHERS = {
    f"{kind}, {size_text(size)}": f"{kind}:{size}"
    for kind in KINDS
    for size in (64 * KIB, MIB, 16 * MIB, 256 * MIB)
}
DTYPES = {dtype: f"{dtype}:{16 * MIB}" for dtype in ("float32", "float16", "bfloat16")}
MANY = {f"{count:,} tensors": f"many:{count}" for count in (1000, 10_000)}


def timed(libraries: list[str], launch: Launch, cases: dict[str, str]) -> Table:
    """Microseconds for each library."""
    times = medians(libraries, launch, [str(HERE / "collectives_worker.py"), *cases.values()])
    return {name: {title: times[name][case] for title, case in cases.items()} for name in times}


def against_fastest(times: Table) -> dict[str, float]:
    ours = times["hvd"]
    return {case: min(times[peer][case] for peer in PEERS) / ours[case] for case in ours}


def allreduce(launch: Launch) -> None:
    floors = {f"a += b, {size_text(size)}": f"local:{size}" for size in SIZES[-2:]}
    both = timed(["hvd", "hvd on torch", *PEERS], launch, ALLREDUCES | floors)
    times = {name: {title: row[title] for title in ALLREDUCES} for name, row in both.items()}
    print_table(times | {"Fastest peer / hvd": against_fastest(times)}, transposed=True)
    for title in floors:
        ratio = times["hvd"][title.removeprefix("a += b, ")] / both["hvd"][title]
        print(f"hvd / {title}: {ratio:.2f}")
    if launch.ranks == 2:
        plots.draw_allreduce(SIZES, times, HERE.parent / "docs" / "allreduce.svg")


def others(launch: Launch) -> None:
    times = timed(["hvd", *PEERS], launch, OTHERS)
    print_table(times | {"Fastest peer / hvd": against_fastest(times)}, transposed=True)


def dtypes(launch: Launch) -> None:
    (times,) = timed(["hvd on torch"], launch, DTYPES).values()
    print_table({"Of float32's rate": {dtype: times["float32"] / times[dtype] for dtype in times}})


def many(launch: Launch) -> None:
    print_table(timed(["hvd on torch", "Horovod"], launch, MANY))


def crowded(launch: Launch) -> None:
    table: Table = {}
    for ranks in CROWDED_RANKS:
        cases = {f"{ranks} ranks, {size_text(size)}": f"allreduce:{size}" for size in CROWDED_SIZES}
        times = timed(["hvd", *PEERS], replace(launch, ranks=ranks), cases)
        for name, row in (times | {"Fastest peer / hvd": against_fastest(times)}).items():
            table.setdefault(name, {}).update(row)
    print_table(table, transposed=True)


def trained(launch: Launch, models: list[str]) -> Table:
    command = [str(HERE / "training_worker.py"), *models]
    return medians(["hvd", "DDP", "Horovod"], replace(launch, steady_heap=True), command)


def training(launch: Launch) -> None:
    print_steps(trained(launch, MODELS), "DDP")


def rounds(launch: Launch) -> None:
    command = [str(HERE / "traffic_worker.py"), "round"]
    counts = (2, 3, 4, 8, 16, 24, 32, 64)
    print_table(
        {f"{n} ranks": run("hvd", replace(launch, ranks=n), command) for n in counts},
        transposed=True,
    )


SECTIONS = {
    section.__name__: section
    for section in (allreduce, others, dtypes, many, crowded, training, rounds)
}
