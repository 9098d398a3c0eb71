"""Parallel layers beside torch's DTensor on Gloo, a rank's memory, and a table's step.

    mpiexec -n 2 python benchmarks/model_parallel.py [mlp] [memory] [tables]

Whatever is compared runs in the same processes, in turns, on one thread a rank.
"""

import copy
import re
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import libraries
import peers
import torch
from torch import nn

import hvd
from hvd import parallel

Rows = dict[str, dict[str, float]]


def in_turns(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each call's median in milliseconds, on the slowest rank."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for number in range(3 + rounds):
        for name in list(calls)[:: (-1) ** number]:
            hvd.barrier()
            start = time.perf_counter()
            calls[name]()
            samples[name].append(hvd.allreduce(time.perf_counter() - start, op=hvd.Max))
    return {name: statistics.median(seconds[3:]) * 1e3 for name, seconds in samples.items()}


def mlp() -> Rows:
    """Milliseconds for GPT-2's block of 768 -> 3072 -> 768."""
    from torch.distributed import tensor
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    libraries.load("Gloo")
    plain = nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768))
    ours = {"0": parallel.ColumnSplit(False), "2": parallel.RowSplit(True)}
    theirs = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    mesh = tensor.init_device_mesh("cpu", (hvd.size(),))
    models = {
        "hvd": parallel.parallelize(copy.deepcopy(plain), ours),
        "DTensor": parallelize_module(copy.deepcopy(plain), mesh, theirs),
    }

    @torch.no_grad()
    def forward(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
        return model(x).sum(1)  # DTensor waits for its allreduce only when the result is used

    def both_ways(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
        model.zero_grad()
        x = x.detach().requires_grad_()
        model(x).square().mean().backward()
        return x.grad.sum(1)

    rows = {}
    for batch, rounds in (1, 300), (512, 40):
        x = torch.randn(batch, 768)
        for label, run in ("forward", forward), ("forward and backward", both_ways):
            for model in models.values():
                torch.testing.assert_close(run(model, x), run(plain, x), atol=1e-4, rtol=1e-4)
            times = in_turns({name: partial(run, m, x) for name, m in models.items()}, rounds)
            rows[f"batch {batch}, {label}"] = times | {"ratio": times["DTensor"] / times["hvd"]}
    return rows


def table(rows: int) -> parallel.ShardedEmbeddingTables:
    optimizer = parallel.RMSProp(0.01, momentum=0.9)
    return parallel.ShardedEmbeddingTables([parallel.Table("t", rows, 16, optimizer)])


def table_step(tables: parallel.ShardedEmbeddingTables, rows: int) -> None:
    """512 bags of 8 ids on each rank, new every time so that no cache holds their rows."""
    generator = torch.Generator().manual_seed(time.perf_counter_ns())
    bags = parallel.Bags(torch.randint(rows, (512, 8), generator=generator))
    tables({"t": bags})["t"].square().mean().backward()
    tables.step()


def resident(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024


def memory() -> Rows:
    """MiB that building and one step add to a rank's peak, beside its share of the whole."""

    def layer(kind: type[nn.Module], width: int) -> None:
        kind((width, width), hvd.size())(torch.ones(8, width)).sum().backward()

    def embedding(rows: int) -> None:
        parallel.ParallelEmbedding(rows, 1024)(torch.arange(8)).sum().backward()

    # For each: what to run, at what size, and the whole's floats with gradients or optimizer state.
    cases = {
        "column 8192 x 8192": (partial(layer, parallel.ColumnParallelLinear), 8192, 2 * 8192**2),
        "row 8192 x 8192": (partial(layer, parallel.RowParallelLinear), 8192, 2 * 8192**2),
        "embedding 65536 x 1024": (embedding, 65536, 2 * 65536 * 1024),
        "table 4M x 16": (lambda n: table_step(table(n), n), 4_000_000, 3 * 4_000_000 * 16),
    }
    rows = {}
    for label, (run, size, floats) in cases.items():
        run(256)  # loads the code
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident("VmRSS")
        run(size)
        peak = hvd.allreduce(resident("VmHWM") - before, op=hvd.Max)
        share = floats * 4 / 2**20 / hvd.size()
        rows[label] = {"peak": peak, "whole / ranks": share, "ratio": peak / share}
    return rows


def tables() -> Rows:
    """Milliseconds for a lookup, its backward pass and an RMSProp step."""
    steps = {f"{n // 10**6}M rows": partial(table_step, table(n), n) for n in (10**6, 10**7)}
    times = in_turns(steps, 300)
    return {"table step": times | {"ratio": times["10M rows"] / times["1M rows"]}}


def main() -> None:
    hvd.init()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for part in memory, tables, mlp:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            rows = part()
            if hvd.rank() == 0:
                print(f"\n{part.__doc__}\n")
                peers.print_table(rows)


if __name__ == "__main__":
    main()
