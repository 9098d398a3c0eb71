"""What `hvd.broadcast_global_variables` does with torch's tensors, modules and optimizers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from hvd._process_set import engine_of, global_process_set
from hvd.torch._optimizer import broadcast_state
from hvd.torch._sharding import broadcast_placed, parameters_of, placements_of


def is_state(value: object) -> bool:
    return isinstance(value, torch.Tensor | torch.nn.Module | Optimizer)


def is_optimizer(value: object) -> bool:
    return isinstance(value, Optimizer)


def global_variables() -> list[Any]:
    return []


def hides_its_model(optimizer: object) -> bool:
    return False


def broadcast(owners: Sequence[Any], root_rank: int) -> None:
    tensors: dict[torch.Tensor, None] = {}  # each once, in order
    for owner in owners:
        tensors |= dict.fromkeys(_tensors_in(owner))
    placed = list(zip(tensors, placements_of(tensors), strict=True))
    whole = [tensor for tensor, placement in placed if placement is None]
    # As one request, so that ranks with different numbers of them get an error.
    engine_of(global_process_set, "broadcast").run(
        "broadcast", whole, whole, "variables", root=root_rank
    )
    broadcast_placed([(None, tensor) for tensor, placement in placed if placement], root_rank)
    for optimizer in filter(is_optimizer, owners):
        broadcast_state(optimizer, root_rank)


def _tensors_in(owner: Any) -> list[torch.Tensor]:
    if isinstance(owner, torch.nn.Module):
        return [*owner.parameters(), *owner.buffers()]
    return parameters_of(owner) if is_optimizer(owner) else [owner]
