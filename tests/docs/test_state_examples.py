"""The examples of the pages on checkpoints and elastic training."""

import torch

import hvd
from tests.docs.fragments import a_model, alike_on_all_ranks, run_page


def checkpoints(sources):
    names = a_model() | {"path": "saved", "epoch": 7}
    names["scheduler"] = torch.optim.lr_scheduler.StepLR(names["optimizer"], 1)
    exec(sources.pop(0), names)
    assert names["state"] == {"epoch": 7, "scheduler": names["scheduler"].state_dict()}


def test_checkpoints(on_ranks, tmp_path):
    run_page(on_ranks, tmp_path, "checkpoints", checkpoints)


def elastic(sources):
    seen = []
    names = a_model() | {"batch_size": 2, "epochs": 3}
    names["train_step"] = lambda batch: seen.extend(batch[1])
    exec(sources.pop(0), names)
    assert len(seen) == 3 * len(names["dataset"]) // hvd.size()
    assert alike_on_all_ranks(names["model"])

    exec(sources.pop(0), names)
    names["state"].size *= 2  # as if half of the ranks had been lost
    names["state"].on_reset()
    assert names["optimizer"].param_groups[0]["lr"] == 0.025


def test_elastic(on_ranks, tmp_path):
    run_page(on_ranks, tmp_path, "elastic", elastic)
