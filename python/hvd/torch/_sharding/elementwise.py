"""Which optimizers may step on a part of a tensor: those that update each element on its own."""

import functools
import inspect
from typing import Any

from torch import Tensor, optim
from torch.optim import Optimizer

from hvd._common import explain
from hvd.torch._placement import placement_of

ELEMENTWISE = (
    optim.ASGD,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SGD,
)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def base_class(optimizer: Optimizer) -> type:
    """The optimizer's class before DistributedOptimizer wrapped it."""
    return getattr(optimizer, "_base_class", type(optimizer))


def is_distributed(optimizer: Optimizer) -> bool:
    return base_class(optimizer) is not type(optimizer)


def check_shardable(operation: str, optimizer: Optimizer) -> None:
    """Raise unless the optimizer does the same to a slice as to those elements of the whole."""
    kind = base_class(optimizer)
    if kind not in ELEMENTWISE and getattr(optimizer, "elementwise", None) is not True:
        problem = (
            f"{kind.__qualname__} cannot be sharded, as it is not known to update each element on "
            f"its own. Use one of {', '.join(known.__name__ for known in ELEMENTWISE)}; or if it "
            "does, give its class the attribute `elementwise = True`."
        )
        raise ValueError(explain(operation, problem))


def check_elementwise(optimizer: Optimizer) -> None:
    """Raise if the optimizer has a shard of a parallel layer, and might treat it as a whole."""
    kind = base_class(optimizer)
    if _steps_elementwise(kind) or getattr(optimizer, "elementwise", None) is True:
        return
    for placement in filter(None, map(placement_of, parameters_of(optimizer))):
        problem = (
            f"{kind.__qualname__} is not known to update each element on its own, and would take "
            f"a shard of the {placement.shape} tensor for the whole. Train parallel layers with an "
            "optimizer such as AdamW; or if this one does, set `optimizer.elementwise = True`."
        )
        raise NotImplementedError(explain("step", problem))


@functools.cache
def _steps_elementwise(kind: Any) -> bool:
    """Whether its `step` is that of such an optimizer, which torch may have wrapped."""
    known = [inspect.unwrap(each.step) for each in (*ELEMENTWISE, optim.SparseAdam)]
    return inspect.unwrap(kind.step) in known
