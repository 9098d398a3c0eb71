"""One rank of compare.py: a training step with SGD. Also runs on Horovod's Python 3.9.

Usage: training_worker.py MODEL... LIBRARY
"""

from __future__ import annotations

import copy
import json
import statistics
import sys
from typing import Any

import torch
from libraries import Library, load
from models import MODELS
from paired import Ranks, time_steps


def distributed(name: str, model: torch.nn.Module) -> tuple[Any, Any]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    if name == "DDP":
        # Horovod's API leaves buffers alone too.
        ddp = torch.nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, forward_sync_buffers=False
        )
        return ddp, optimizer
    import horovod.torch as hvd

    return model, hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())


def measure(name: str, library: Library, label: str) -> dict[str, float]:
    torch.manual_seed(0)
    plain, batch = MODELS[label]()
    batch = batch.roll(library.rank, -1)
    shared = distributed(name, copy.deepcopy(plain))
    alone = plain, torch.optim.SGD(plain.parameters(), lr=1e-3)
    flat = torch.zeros(sum(param.numel() for param in plain.parameters()))

    def step(model: Any, optimizer: Any) -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    def summed(array: Any) -> Any:
        library.sum_in_place(library.wrap(array))
        return array

    ranks = Ranks(library.rank, library.size, summed)
    figures = time_steps(ranks, lambda: step(*shared), lambda: step(*alone))
    weights = torch.cat([param.detach().flatten() for param in shared[0].parameters()])
    total = weights.clone()
    library.sum_in_place(total)
    assert torch.allclose(total, weights * library.size), "the replicas have drifted apart"

    def backward() -> float:
        plain.zero_grad()
        return ranks.slowest(plain(batch).square().mean().backward)

    def transfer() -> float:
        return ranks.slowest(lambda: library.sum_in_place(flat))

    figures["samples"] = len(batch) * library.size / figures["step"] * 1e3
    for part in backward, transfer:
        figures[part.__name__] = statistics.median(part() for _ in range(5))
    return {f"{label}: {figure}": value for figure, value in figures.items()}


if __name__ == "__main__":
    *labels, which = sys.argv[1:]
    loaded = load({"DDP": "Gloo", "hvd": "hvd on torch"}.get(which, which))
    figures = {k: v for label in labels for k, v in measure(which, loaded, label).items()}
    if loaded.rank == 0:
        print(json.dumps(figures))
