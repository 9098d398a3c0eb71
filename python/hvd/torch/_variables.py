"""What `hvd.broadcast_global_variables` does with modules and optimizers."""

from collections.abc import Collection

import torch

from hvd.torch import _optimizer_state
from hvd.torch._options import parameters_of
from hvd.torch.functions import broadcast_parameters


def broadcast_state(
    owners: Collection[torch.nn.Module | torch.optim.Optimizer], root_rank: int
) -> None:
    """Broadcast modules' parameters and buffers, and optimizers' parameters and state."""
    tensors: dict[torch.Tensor, None] = {}  # each once, in order
    for owner in owners:
        if isinstance(owner, torch.nn.Module):
            tensors |= dict.fromkeys([*owner.parameters(), *owner.buffers()])
        else:
            tensors |= dict.fromkeys(parameters_of(owner))
    broadcast_parameters({f"variable.{i}": tensor for i, tensor in enumerate(tensors)}, root_rank)
    for owner in owners:
        if isinstance(owner, torch.optim.Optimizer):
            _optimizer_state.broadcast(owner, root_rank)
