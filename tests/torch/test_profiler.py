import torch
from torch.profiler import profile

import hvd.torch as hvd


def test_collectives_are_spans_in_the_profiler(on_ranks):
    def body():
        model = torch.nn.Linear(4, 4)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
        with profile() as calls:
            hvd.allreduce(torch.ones(3), name="loss")
            hvd.allgather(torch.ones(3)), hvd.allgather(torch.ones(3))
            hvd.synchronize(hvd.broadcast_async(torch.ones(3), 0, name="seed"))
        hvd.barrier()
        with profile() as step:
            model(torch.ones(4)).sum().backward()
            optimizer.step()
        return [
            {row.key: row.count for row in seen.key_averages() if row.key.startswith("hvd::")}
            for seen in (calls, step)
        ]

    for calls, step in on_ranks(2, body):
        assert calls == {
            "hvd::allreduce.loss": 1,
            "hvd::allgather": 2,
            "hvd::start broadcast.seed": 1,
            "hvd::wait broadcast.seed": 1,
        }
        assert any("allreduce" in name for name in step)
