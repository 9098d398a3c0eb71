"""The rules for the arguments that the optimizers of all frameworks share."""

import math
import numbers
import operator
import warnings
from collections.abc import Callable
from typing import Any

from hvd import _core
from hvd._common import explain, ops
from hvd._process_set import ProcessSet
from hvd._runtime import require_world, uses_nccl

Groups = int | list[list[Any]] | None


def identity(variable: Any) -> Any:
    """The one object behind a TensorFlow variable and all of Keras's wrappers around it."""
    return getattr(variable, "handle", variable)


def checked_passes(operation: str, passes: Any) -> int:
    if not isinstance(passes, numbers.Real) or passes < 1 or passes % 1 != 0:
        problem = f"backward_passes_per_step is {passes!r}. Pass 1, 2, and so on."
        raise ValueError(explain(operation, problem))
    return int(float(passes))


def check_predivide(operation: str, factor: float, op: int) -> None:
    given = f"gradient_predivide_factor is {factor!r}"
    if factor != 1 and op != ops.Average:
        raise ValueError(explain(operation, f"{given} with op={ops.NAMES[op]}. Use Average."))
    if factor == 0 or not math.isfinite(factor):
        raise ValueError(explain(operation, f"{given}. Pass a finite divisor."))


def check_adasum(process_set: ProcessSet, on_gpu: bool = False) -> None:
    """Raise NotImplementedError, ahead of any training, if the set cannot run Adasum."""
    world = require_world("DistributedOptimizer")
    hosts = len(world.host_sizes) if on_gpu and uses_nccl() else 0
    _core.check_adasum(process_set.ranks or [], world.rank, process_set.process_set_id == 0, hosts)


def groups_asked_for(groups: Any, num_groups: int, stacklevel: int) -> Any:
    """`groups`, or else its deprecated spelling. `stacklevel` counts from the caller."""
    if not num_groups:
        return groups
    message = "Parameter `num_groups` is deprecated; pass `groups`."
    warnings.warn(message, DeprecationWarning, stacklevel=stacklevel + 1)
    return num_groups if groups is None else groups


def checked_groups(operation: str, groups: Any, is_variable: Callable[[Any], bool]) -> Groups:
    def bad_argument(problem: str) -> ValueError:
        mend = "Pass a positive integer, or a list of lists of variables."
        return ValueError(explain(operation, f"{problem}. {mend}"))

    if groups is None:
        return None
    if not isinstance(groups, list | tuple):
        if not hasattr(groups, "__index__") or operator.index(groups) <= 0:
            raise bad_argument(f"groups is {groups!r}")
        return operator.index(groups)
    seen = set()
    for group in groups:
        if not isinstance(group, list | tuple):
            raise bad_argument(f"groups holds a {type(group).__qualname__}")
        for member in group:
            if not is_variable(member):
                raise bad_argument(f"a group holds a {type(member).__qualname__}")
            if id(identity(member)) in seen:
                problem = "groups lists a variable twice. Put each in one group at most."
                raise ValueError(explain(operation, problem))
            seen.add(id(identity(member)))
    return [list(group) for group in groups]
