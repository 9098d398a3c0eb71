"""A model, its data, and plain torch training it in one process on the joined batch."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor

BATCH = 12
STEPS = 4


def network(seed=0, widths=(7, 301, 259, 33, 3)):
    """No number of ranks divides its widths, and its gradients are of 24 B to 600 KB."""
    torch.manual_seed(seed)
    layers = map(nn.Linear, widths, widths[1:])
    return nn.Sequential(*(nn.Sequential(layer, nn.Tanh()) for layer in layers)).double()


def batch(step, rank=0, size=1):
    """A rank's share of the step's inputs and targets. By default, all."""
    generator = torch.Generator().manual_seed(step)
    rows = torch.randn(BATCH, 10, generator=generator, dtype=torch.float64)
    return [part.contiguous() for part in rows.chunk(size)[rank].split([7, 3], dim=1)]


def batches(rank=0, size=1, steps=range(STEPS)):
    return [batch(step, rank, size) for step in steps]


def sgd(parameters):
    """Unlike Adam, it shows a gradient of the wrong scale."""
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def backward(model, inputs, targets):
    loss = nn.functional.mse_loss(model(inputs).to(targets.dtype), targets)
    loss.backward()
    return loss.detach()


def train(model, data=None, optimizer=None, backward=backward):
    """Returns the model. `backward` is called with it and each batch's parts."""
    optimizer = optimizer or sgd(model.parameters())
    for parts in batches() if data is None else data:
        optimizer.zero_grad()
        backward(model, *parts)
        optimizer.step()
    return model


def clipping(norms):
    """A `backward` that clips every step's gradients, and notes their norm."""

    def clipped(model, *parts):
        backward(model, *parts)
        norms.append(whole(nn.utils.clip_grad_norm_(model.parameters(), 0.05)))
        assert norms[-1] > 0.05

    return clipped


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_close(actual, expected, atol=1e-12):
    torch.testing.assert_close(actual, expected, rtol=0, atol=atol)


def assert_same(model, alone, atol=1e-12):
    """Parameters and buffers, in order, since wrappers change the names."""
    tensors = list(map(whole, model.state_dict().values()))
    assert_close(tensors, list(alone.state_dict().values()), atol)
