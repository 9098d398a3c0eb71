"""Runs a page's examples on the shared ranks, with the names that it leaves to its reader."""

import contextlib
import os

import torch
from torch import nn
from torch.utils.data import TensorDataset

import hvd
from tests.harness.docs import examples


def run_page(on_ranks, folder, page, check):
    """Calls `check` on 2 ranks with the page's examples, all of which it must pop and run."""

    def run(sources):
        with contextlib.ExitStack() as stack:
            stack.callback(os.chdir, os.getcwd())
            os.chdir(folder)
            check(sources)
        assert not sources, "an example has not been run"

    on_ranks(2, run, examples(page))


def a_model():
    """Other weights on each rank, and the same data."""
    torch.manual_seed(0)
    dataset = TensorDataset(torch.randn(16, 4), torch.randint(4, (16,)))
    torch.manual_seed(hvd.rank())
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    return {
        "torch": torch,
        "nn": nn,
        **vars(nn.functional),
        **vars(torch.utils.data),
        "dataset": dataset,
        "model": model,
        "optimizer": optimizer,
    }


def alike_on_all_ranks(model):
    first, *others = hvd.allgather_object(model.weight.tolist())
    return all(other == first for other in others)
