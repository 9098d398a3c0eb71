"""compare.py's tables for the ranks of one host."""

import statistics
from dataclasses import replace
from pathlib import Path

import plots
import turns
from peers import Launch, Table, medians, print_steps, print_table, run, size_text, three_figures

HERE = Path(__file__).parent
MPIS = ["MPICH", "Open MPI", "Intel MPI"]
ON_TORCH = ["Horovod", "Gloo"]
PEERS = [*ON_TORCH, *MPIS]
KIB, MIB = 1 << 10, 1 << 20
# Odd sizes between the round ones would show a hole.
SIZES = [8, 4 * KIB, 8200, 20_000, 64 * KIB, 300_008, MIB, 5_000_008, 16 * MIB, 128 * MIB]
KINDS = ["broadcast", "allgather", "reducescatter", "alltoall"]
# Both divide among any of these ranks.
CROWDED_RANKS, CROWDED_SIZES = (3, 4, 8), (96, 12 * MIB)
MODELS = ["100 x Linear(64, 64)", "4 x Linear(2048, 2048)", "ResNet-18", "Transformer"]

# From a column's title to the worker's name for its case.
ALLREDUCES = {size_text(size): f"allreduce:{size}" for size in SIZES}
OTHERS = {
    f"{kind}, {size_text(size)}": f"{kind}:{size}"
    for kind in KINDS
    for size in (8, 64 * KIB, MIB, 16 * MIB)
}
DTYPES = {dtype: f"{dtype}:{16 * MIB}" for dtype in ("float32", "float16", "bfloat16")}
MANY = {f"{count:,} tensors": f"many:{count}" for count in (1000, 10_000)}


def timed(libraries: list[str], launch: Launch, cases: dict[str, str], *flags: str) -> Table:
    """Microseconds for each library."""
    command = [str(HERE / "collectives_worker.py"), *flags]
    if launch.hosts or "--busy" in flags or set(libraries) & set(ON_TORCH):
        times = medians(libraries, launch, [*command, *cases.values()])
    else:
        times = turns.medians(libraries, launch, command, list(cases.values()))
    return {name: {title: times[name][case] for title, case in cases.items()} for name in times}


def against_fastest(times: Table, peers: list[str], ours: str = "hvd") -> dict[str, float]:
    return {
        case: min(times[peer][case] for peer in peers) / times[ours][case] for case in times[ours]
    }


def print_ratios(
    libraries: list[str], launch: Launch, kinds: list[str], sizes: list[int], *flags: str
) -> None:
    """The first library's speed over the fastest other's, and the times of both."""
    ours, *peers = libraries
    cases = {f"{kind}:{size}": (size_text(size), kind) for kind in kinds for size in sizes}
    times = timed(libraries, launch, {case: case for case in cases}, *flags)
    rows: dict[str, dict[str, str]] = {size_text(size): {} for size in sizes}
    for case, ratio in against_fastest(times, peers, ours).items():
        size, kind = cases[case]
        both = (three_figures(times[ours][case] * factor) for factor in (1, ratio))
        rows[size][kind] = f"**{ratio:.2f}** ({' / '.join(both)})"
    print_table(rows)


def allreduce(launch: Launch) -> None:
    floors = {f"a += b, {size_text(size)}": f"local:{size}" for size in SIZES[-2:]}
    both = timed(["hvd", "hvd on torch", *MPIS], launch, ALLREDUCES | floors)
    both |= timed(ON_TORCH, launch, ALLREDUCES)
    times = {name: {title: row[title] for title in ALLREDUCES} for name, row in both.items()}
    ratios = {
        f"Fastest peer / {ours}": against_fastest(times, PEERS, ours)
        for ours in ("hvd", "hvd on torch")
    }
    print_table(times | ratios, transposed=True)
    for title in floors:
        ratio = times["hvd"][title.removeprefix("a += b, ")] / both["hvd"][title]
        print(f"hvd / {title}: {ratio:.2f}")
    if launch.ranks == 2:
        plots.draw_allreduce(SIZES, times, HERE.parent / "docs" / "allreduce.svg")


def others(launch: Launch) -> None:
    print_ratios(["hvd", *MPIS], launch, KINDS, SIZES)


def refused(launch: Launch) -> None:
    print_ratios(
        ["hvd", *MPIS], launch, ["allreduce", *KINDS], SIZES[4::2] + SIZES[-1:], "--refused"
    )


def on_torch(launch: Launch) -> None:
    print_ratios(["hvd on torch", *ON_TORCH], launch, KINDS, [64 * KIB, 16 * MIB])


def dtypes(launch: Launch) -> None:
    (times,) = timed(["hvd on torch"], launch, DTYPES).values()
    print_table({"Of float32's rate": {dtype: times["float32"] / times[dtype] for dtype in times}})


def many(launch: Launch) -> None:
    print_table(timed(["hvd on torch", "Horovod"], launch, MANY))


def crowded(launch: Launch) -> None:
    for ranks in CROWDED_RANKS:
        print(f"\n{ranks} ranks:\n")
        crowd = replace(launch, ranks=ranks)
        print_ratios(["hvd", *MPIS], crowd, ["allreduce", *KINDS], list(CROWDED_SIZES))


def busy(launch: Launch) -> None:
    table: Table = {}
    for ranks in (launch.ranks, 2 * launch.ranks):
        sizes = 4 * KIB, MIB, 16 * MIB
        cases = {f"{ranks} ranks, {size_text(size)}": f"allreduce:{size}" for size in sizes}
        times = timed(["hvd on torch", "Gloo"], replace(launch, ranks=ranks), cases, "--busy")
        times["Gloo / hvd"] = against_fastest(times, ["Gloo"], "hvd on torch")
        for name, row in times.items():
            table.setdefault(name, {}).update(row)
    print_table(table, transposed=True)


def steadiness(launch: Launch) -> None:
    """Samples from many launches, in the order of how long their cores took to swap a line."""
    command = [str(HERE / "steadiness_worker.py")]
    found = [run("hvd", launch, command) for _ in range(5 * launch.runs)]
    found.sort(key=lambda sample: sample["A cache line there and back"])
    fifth = len(found) // 5
    parts = {"Nearest fifth of launches": found[:fifth], "Farthest fifth": found[-fifth:]}
    print_table(
        {
            title: {case: statistics.median(sample[case] for sample in part) for case in part[0]}
            for title, part in parts.items()
        }
    )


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
    for section in (
        *(allreduce, others, refused, on_torch, dtypes, many),
        *(crowded, busy, steadiness, training, rounds),
    )
}
