"""Giving every rank the root's parameters, optimizer state and objects."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from hvd._collectives import allgather_object, broadcast_object
from hvd._common import explain
from hvd.torch import _optimizer
from hvd.torch._optimizer import zero_gradient
from hvd.torch._sharding import broadcast_placed, parameters_of

__all__ = [
    "allgather_object",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
]


def broadcast_parameters(params: Mapping[str, Any] | Iterable[Any], root_rank: int) -> None:
    """Overwrite tensors in place with the root's.

    `params` is a state dict, or an iterable of tensors or of (name, tensor) pairs. An entry that is
    no tensor or None raises `ValueError`. A shard of a parallel layer comes from its replica in the
    root's group.
    """
    if not isinstance(params, Iterable) or isinstance(params, torch.Tensor | str | set):
        problem = f"got a {type(params).__qualname__}. Pass model.state_dict(), or a list."
        raise ValueError(explain("broadcast_parameters", problem))
    entries = params.items() if isinstance(params, Mapping) else params
    pairs = [entry if isinstance(entry, tuple) else (None, entry) for entry in entries]
    for name, value in pairs:
        if value is not None and not hasattr(value, "shape"):
            problem = (
                f"{name or 'an entry'} is a {type(value).__qualname__}, which cannot change in "
                "place. Leave it out, and send it with broadcast_object."
            )
            raise ValueError(explain("broadcast_parameters", problem))
    named = [(name if name is None else str(name), value) for name, value in pairs]
    broadcast_placed([pair for pair in named if pair[1] is not None], root_rank)


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, model: torch.nn.Module | None = None
) -> None:
    """Give every rank the root's optimizer state and options. Only the root need have any.

    The state of a parallel layer's shard comes from its replica in the root's group, so all of that
    group must have loaded theirs.

    As in Horovod, an optimizer without state is left with gradients of zeros in place of None. They
    are sparse for `SparseAdam`, and for the sparse embeddings in `model`.
    """
    was_fresh = not optimizer.state
    _optimizer.broadcast_state(optimizer, root_rank)
    if not was_fresh:
        return
    sparse = {
        module.weight
        for module in (() if model is None else model.modules())
        if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.sparse
    }
    all_sparse = isinstance(optimizer, torch.optim.SparseAdam)
    for param in parameters_of(optimizer):
        if param.requires_grad and param.grad is None:
            param.grad = zero_gradient(param, int(all_sparse or param in sparse))
