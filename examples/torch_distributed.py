"""Train with torch's own DistributedDataParallel, on hvd's engine.

    torchrun --nproc-per-node 2 examples/torch_distributed.py
    horovodrun -np 2 --torch-env python examples/torch_distributed.py

This is an ordinary torch.distributed script, and imports nothing of hvd. One word differs.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def main():
    dist.init_process_group("hvd")  # was "gloo"
    rank, size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    points = torch.rand(1024, 2) * 4 - 2
    inputs = points[rank::size]
    targets = inputs.prod(dim=1, keepdim=True).sin()

    model = DistributedDataParallel(nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 1)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for step in range(1, 301):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            total = loss.detach()
            dist.all_reduce(total)
            if rank == 0:
                print(f"step {step:3}  loss {total / size:.4f}  on {size} x {dist.get_backend()}")

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
