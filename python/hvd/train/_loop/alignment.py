"""Making sure that the ranks hold one model, since only gradients travel within an epoch."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hvd import _collectives, _runtime
from hvd._common import explain
from hvd.torch._checksum import digest
from hvd.torch._optimizer import broadcast_state
from hvd.torch._sharding import is_distributed, parameters_of
from hvd.train._store import likeness


def align(operation: str, model: nn.Module, optimizer: Optimizer) -> None:
    """Give all ranks rank 0's value of all that training keeps the same on them.

    Cost: a broadcast of the trained parameters and the model's buffers, and one of the
    optimizer's state only if that differs.
    """
    if _runtime.size() == 1:
        return
    names = _names(model, optimizer)
    # A DistributedOptimizer matches gradients by name, and a plain one by position.
    ordered = names if is_distributed(optimizer) else parameters_of(optimizer)
    positions = {param: index for index, param in enumerate(names)}
    listing = digest([(positions[param], param.requires_grad) for param in ordered])
    mend = "On every rank, list the same parameters in the same order, and freeze the same ones."
    _collectives.require_same(operation, "the checksum of the optimizer's list", listing, mend)
    trained = [param for param in names if param.requires_grad and not is_lazy(param)]
    _collectives.broadcast_global_variables(0, [*trained, *saved_buffers(model).values()])
    if likeness.first_unlike(operation, likeness.optimizer_state(optimizer, names), exact=True):
        broadcast_state(optimizer, 0)


def require_alike(operation: str, params: Mapping[str, Tensor]) -> None:
    """For parameters that may be a rank's own, and so must not be overwritten."""
    if _runtime.size() > 1 and (what := likeness.first_unlike(operation, likeness.weights(params))):
        problem = (
            f"the parameter {what}. Build the model from one seed, or first call "
            "hvd.broadcast_global_variables(0, model), after a batch if the model is lazy. Keep a "
            "module that is each rank's own outside the model."
        )
        raise ValueError(explain(operation, problem))


def untrained(model: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    trained = {param for param in parameters_of(optimizer) if param.requires_grad}
    return {name: param for name, param in model.named_parameters() if param not in trained}


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The dense buffers in the state dict. The rest may be a rank's own data."""
    dense = {id(b) for b in model.buffers() if not is_lazy(b) and b.layout is torch.strided}
    entries = model.state_dict(keep_vars=True)
    return {name: value for name, value in entries.items() if id(value) in dense}


def _names(model: nn.Module, optimizer: Optimizer) -> dict[Tensor, str]:
    """Of the optimizer's parameters: the model's in its order, and then any others."""
    params = dict.fromkeys(parameters_of(optimizer))
    names: dict[Tensor, str] = {p: name for name, p in model.named_parameters() if p in params}
    return names | {p: f"parameter {index}" for index, p in enumerate(params) if p not in names}
