"""DistributedOptimizer's arguments, checked."""

import functools
import inspect
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from hvd import _runtime
from hvd._common import explain, ops
from hvd._gradients import Groups, check_adasum, check_predivide, checked_passes
from hvd._process_set import ProcessSet, check_process_set
from hvd.torch._optimizer.reduction import Reduction
from hvd.torch._sharding import parameters_of, placement_of

OPERATION = "DistributedOptimizer"


def bad_argument(problem: str, kind: type[Exception] = ValueError) -> Exception:
    return kind(explain(OPERATION, problem))


def has_shards(optimizer: torch.optim.Optimizer) -> bool:
    return any(map(placement_of, parameters_of(optimizer)))


@functools.cache
def steers_by_loss(base: Any) -> bool:
    """Whether the optimizer needs a closure, as LBFGS does. All ranks must then see one loss."""
    closure = inspect.signature(base.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


@dataclass
class Options:
    """How an optimizer's gradients are reduced."""

    names: dict[torch.Tensor, str]
    compression: Any
    backward_passes_per_step: int
    op: int
    gradient_predivide_factor: float
    groups: Groups
    sparse_as_dense: bool
    process_set: ProcessSet
    shard_state: bool = False

    def __post_init__(self) -> None:
        self.backward_passes_per_step = checked_passes(OPERATION, self.backward_passes_per_step)
        self.op = ops.resolve(OPERATION, self.op)
        check_predivide(OPERATION, self.gradient_predivide_factor, self.op)
        check_process_set(OPERATION, self.process_set)

    def check(self, optimizer: torch.optim.Optimizer) -> None:
        """Raise if the options do not suit `optimizer`, or the job."""
        op = ops.NAMES[self.op]
        if self.shard_state and self.op == ops.Adasum:
            raise bad_argument("shard_state does not work with op=Adasum. Use Average.")
        needs_sparse = isinstance(optimizer, torch.optim.SparseAdam) and not self.sparse_as_dense
        if needs_sparse and self.op in (ops.Min, ops.Max, ops.Product):
            problem = f"SparseAdam's sparse gradients have no {op}. Pass sparse_as_dense=True."
            raise bad_argument(problem, NotImplementedError)
        if self.op in (ops.Adasum, ops.Product) and has_shards(optimizer):
            problem = f"op={op} does not work on parallel layers. Use Average or Sum."
            raise bad_argument(problem, NotImplementedError)
        if isinstance(optimizer, torch.optim.LBFGS) and has_shards(optimizer):
            problem = "LBFGS would steer each rank by its own shards. Use an elementwise optimizer."
            raise bad_argument(problem, NotImplementedError)
        if _runtime.size() > 1 and self.op == ops.Adasum:  # in this order, to raise before init
            check_adasum(self.process_set, all(param.is_cuda for param in parameters_of(optimizer)))

    def adds(self) -> bool:
        return self.op in (ops.Average, ops.Sum)

    def settings(self) -> tuple[object, ...]:
        """Optimizers for which these are equal can share a reducer."""
        return self.reduction(self.process_set), self.backward_passes_per_step, self.shard_state

    def reduction(self, process_set: ProcessSet, scale: float = 1.0) -> Reduction:
        factor = self.gradient_predivide_factor
        return Reduction(
            process_set, self.op, 1 / factor, factor * scale, self.compression, self.sparse_as_dense
        )


def checked_names(
    optimizer: torch.optim.Optimizer, named_parameters: Iterable[tuple[str, torch.Tensor]] | None
) -> dict[torch.Tensor, str]:
    """Each parameter's name. Surplus entries are kept, for parameters that are added later."""
    if named_parameters is None:
        return {}
    pairs = list(named_parameters)
    for pair in pairs:
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise bad_argument(
                f"named_parameters holds a {type(pair).__qualname__}. Pass (name, parameter) "
                "tuples, such as model.named_parameters()."
            )
    repeated = [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]
    if repeated:
        raise bad_argument(f"names in named_parameters must be unique, but {repeated} repeat.")
    names = {param: str(name) for name, param in pairs}
    unnamed = [tuple(param.shape) for param in parameters_of(optimizer) if param not in names]
    if unnamed:
        raise bad_argument(
            f"named_parameters omits {len(unnamed)} of the optimizer's parameters, the first of "
            f"shape {unnamed[0]}. Name them all, or pass named_parameters=None."
        )
    return names
