"""Wrote horovod_checkpoint.pt, on 2 ranks of Horovod 0.28.1 with torch 2.1, and resumes from it.

The file also holds the weights with which Horovod's uninterrupted run ended.
"""

import copy
from pathlib import Path

import torch

import horovod.torch as hvd


def build():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(steps, model, optimizer, scheduler):
    for step in steps:
        inputs = torch.arange(12.0).view(4, 3).mul(1 + step + 7 * hvd.rank()).sin()
        optimizer.zero_grad()
        (model(inputs) - inputs[:, :1]).square().mean().backward()
        optimizer.step()
        scheduler.step()


def write(path):
    parts = build()
    hvd.broadcast_parameters(parts["model"].state_dict(), root_rank=0)
    train(range(3), **parts)
    checkpoint = copy.deepcopy({name: part.state_dict() for name, part in parts.items()})
    train(range(3, 6), **parts)
    if hvd.rank() == 0:
        torch.save({**checkpoint, "model when finished": parts["model"].state_dict()}, path)


def resume(path):
    parts, checkpoint = build(), None
    if hvd.rank() == 0:
        checkpoint = torch.load(path)
        parts["model"].load_state_dict(checkpoint["model"])
        parts["optimizer"].load_state_dict(checkpoint["optimizer"])
    hvd.broadcast_parameters(parts["model"].state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(parts["optimizer"], root_rank=0)
    parts["scheduler"].load_state_dict(hvd.broadcast_object(checkpoint and checkpoint["scheduler"]))
    train(range(3, 6), **parts)
    return parts["model"].state_dict()


if __name__ == "__main__":
    hvd.init()
    write(Path(__file__).with_suffix(".pt"))
