"""compare.py's tables for torch.distributed: how many times as long Gloo takes as our back end."""

import turns
from on_one_host import HERE, KIB, MIB
from peers import Launch, print_table, size_text, three_figures

CALLS = {
    "`all_reduce`": "allreduce",
    "`all_gather_into_tensor`": "allgather",
    "`reduce_scatter_tensor`": "reducescatter",
    "`broadcast`": "broadcast",
    "`all_to_all_single`": "alltoall",
    "`reduce`": "reduce",
    "`gather`": "gather",
    "`scatter`": "scatter",
    "`send`, round all ranks": "send",
}
STEPS = {"DDP": "ddp", "FSDP2": "fsdp"}


def _compare(launch: Launch, kinds: dict[str, str], counts: dict[str, int]) -> None:
    cases = [f"{kind}:{count}" for kind in kinds.values() for count in counts.values()]
    command = [str(HERE / "collectives_worker.py")]
    ours, gloo = turns.medians(["hvd back end", "Gloo"], launch, command, cases).values()

    def cell(case: str) -> str:
        return f"**{three_figures(gloo[case] / ours[case])}** ({three_figures(ours[case])})"

    print_table(
        {
            row: {column: cell(f"{kind}:{count}") for column, count in counts.items()}
            for row, kind in kinds.items()
        }
    )


def calls(launch: Launch) -> None:
    _compare(launch, CALLS, {size_text(size): size for size in (4 * KIB, MIB, 32 * MIB)})


def steps(launch: Launch) -> None:
    _compare(launch, STEPS, {f"{rows} rows": rows for rows in (8, 32, 256)})


SECTIONS = {"backend_calls": calls, "backend_steps": steps}
