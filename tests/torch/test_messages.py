"""Messages beside an optimizer."""

import torch

import horovod.torch as hvd


def test_a_first_message_may_carry_a_gradient_that_only_its_sender_reads(on_ranks):
    def body():
        hvd.shutdown()  # so that no message has come before
        hvd.init()
        model = torch.nn.Linear(2, 1, bias=False)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
        seen = torch.zeros(1, 2)
        model(torch.full((2,), 1.0 + hvd.rank())).sum().backward()
        if hvd.rank() == 0:
            hvd.send(model.weight.grad, 1)
        else:
            hvd.recv(seen, 0)
        optimizer.step()
        return seen.tolist()

    assert on_ranks(2, body)[1] == [[1.5, 1.5]]
