"""Trains on 1, 3, 2 and 3 ranks, with all that keeps something between steps."""

import resizing
import torch
from events import log
from torch import nn
from torch.optim import lr_scheduler

import horovod.torch as hvd

STEPS = 10


class Training:
    """Two models whose parameters have the same names. The scheduler is not for the state."""

    def __init__(self, seed, is_distributed):
        torch.manual_seed(seed)
        norm = hvd.SyncBatchNorm if is_distributed else nn.BatchNorm1d
        self.first = nn.Sequential(nn.Linear(3, 5, bias=False), norm(5)).double()
        self.second = nn.Sequential(nn.Linear(5, 3)).double()
        self.adam = torch.optim.Adam(self.first.parameters(), 0.05)
        self.sgd = torch.optim.SGD(self.second.parameters(), 0.1, momentum=0.5)
        parts = lr_scheduler.LinearLR(self.sgd, 0.5), lr_scheduler.StepLR(self.sgd, 3, 0.5)
        self.scheduler = lr_scheduler.SequentialLR(self.sgd, parts, [3])
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2, growth_interval=3)
        if is_distributed:
            wrap, passes = hvd.DistributedOptimizer, {"backward_passes_per_step": 2}
            self.sgd = wrap(self.sgd, self.second.named_parameters(), **passes)
            self.adam = wrap(self.adam, self.first.named_parameters(), shard_state=True, **passes)

    def step(self, number, rank=0, size=1, at=lambda moment: None):
        """It clears the gradients last, so any that outlast a recovery would count."""
        for index in range(2):
            seed = torch.Generator().manual_seed(2 * number + index)
            inputs = torch.randn(6, 3, dtype=torch.float64, generator=seed)[rank::size]
            loss = (self.second(self.first(inputs)) - inputs.sin()).square().mean()
            at(f"pass {index}")
            self.scaler.scale(loss).backward()
        self.scaler.step(self.adam)
        at("between the optimizers")
        self.scaler.step(self.sgd)
        self.scaler.update()
        self.scheduler.step()
        self.first.zero_grad()
        self.second.zero_grad()

    def results(self):
        tensors = *self.first.state_dict().values(), *self.second.state_dict().values()
        numbers = torch.cat([tensor.double().flatten() for tensor in tensors]).tolist()
        return [*numbers, self.sgd.param_groups[0]["lr"], self.scaler.get_scale()]


@hvd.elastic.run
def train(state, training):
    def at(moment):
        if (state.step, moment) == (5, "pass 1"):
            resizing.die_once("first", 0)
        if (state.step, moment) == (9, "between the optimizers"):
            resizing.die_once("second", 1)

    log("start", step=state.step)
    while state.step < STEPS:
        if state.step in (1, 7):  # which are not committed
            resizing.resize(state, 3)
        training.step(state.step, hvd.rank(), hvd.size(), at)
        state.step += 1
        if state.step % 2 == 0:
            state.commit()


def main():
    hvd.init()
    torch.set_num_threads(1)
    own = Training(hvd.rank(), is_distributed=True)
    state = hvd.elastic.TorchState(own.first, own.adam, second=own.second, sgd=own.sgd, step=0)
    state.register_reset_callbacks([lambda: log("reset", sum=int(hvd.allreduce(torch.ones(1))))])
    train(state, own)
    log("end", results=own.results())


if __name__ == "__main__":
    main()
