"""How a tape or an optimizer of TensorFlow or Keras reduces gradients. Imports no framework."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from hvd._common import explain, ops, split_list
from hvd._compression import Compression
from hvd._gradients import options as rules
from hvd._gradients.options import identity
from hvd._process_set import ProcessSet, check_process_set, check_registered, global_process_set
from hvd._runtime import recovery

# Variables travel in buckets of about this many elements. With fewer, each small gradient pays for
# an op and a round; with more, less of the transfer hides behind the backward pass.
_BUCKET_ELEMENTS = 1 << 22


def buckets_by_size(variables: Sequence[Any]) -> list[list[int]]:
    """Runs of consecutive positions. They depend on shapes alone, so all ranks find the same."""
    buckets: list[list[int]] = []
    room = 0
    for position, variable in enumerate(variables):
        shape = variable.shape
        elements = 0 if getattr(shape, "rank", 0) is None else math.prod(n or 0 for n in shape)
        if elements > room or not buckets:
            buckets.append([])
            room = _BUCKET_ELEMENTS
        buckets[-1].append(position)
        room -= elements
    return buckets


@dataclass
class ReductionPlan:
    """The arguments that the wrappers share, checked. They have the wrappers' names."""

    operation: str
    op: int = ops.Average
    compression: Any = Compression.none
    sparse_as_dense: bool = False
    gradient_predivide_factor: float = 1.0
    backward_passes_per_step: int = 1
    average_aggregated_gradients: bool = False
    num_groups: int = 0
    groups: rules.Groups = None
    process_set: ProcessSet = global_process_set
    scale_local_gradients: bool = True
    device_dense: str = ""
    device_sparse: str = ""
    local_layers: Any = None

    @classmethod
    def of(cls, operation: str, arguments: Mapping[str, Any]) -> "ReductionPlan":
        """The plan among a wrapper's arguments, which each wrapper lists in an order of its own."""
        given = {field.name for field in fields(cls)} & arguments.keys()
        return cls(operation, **{name: arguments[name] for name in given})

    def __post_init__(self) -> None:
        operation, passes = self.operation, self.backward_passes_per_step
        self.op = ops.resolve(operation, self.op)
        check_process_set(operation, self.process_set)
        self.backward_passes_per_step = rules.checked_passes(operation, passes)
        rules.check_predivide(operation, self.gradient_predivide_factor, self.op)
        groups = rules.groups_asked_for(self.groups, self.num_groups, stacklevel=5)
        self.groups = rules.checked_groups(operation, groups, lambda v: hasattr(v, "shape"))
        self._list_local_layers()

    def bad_argument(self, problem: str) -> ValueError:
        return ValueError(explain(self.operation, problem))

    def reduces(self) -> bool:
        """Whether this rank has others to reduce with, or may get some."""
        check_registered(self.operation, self.process_set)
        has_others = self.process_set.size() != 1 or recovery.may_resize()
        return bool(self.process_set.included()) and has_others

    def scale_factors(self) -> tuple[float, float]:
        return 1 / self.gradient_predivide_factor, self.gradient_predivide_factor

    def buckets(self, variables: Sequence[Any]) -> list[Sequence[int]]:
        """The positions in `variables` of the gradients that travel as one request."""
        if isinstance(self.groups, int):
            return [run for run in split_list(range(len(variables)), self.groups) if run]
        group_of = {id(identity(v)): i for i, group in enumerate(self.groups or ()) for v in group}
        members: dict[int | None, list[int]] = {}
        for position, variable in enumerate(variables):
            members.setdefault(group_of.get(id(identity(variable))), []).append(position)
        rest = members.pop(None, [])
        runs = buckets_by_size([variables[position] for position in rest])
        return [*members.values(), *([rest[i] for i in run] for run in runs)]

    def _list_local_layers(self) -> None:
        given = [] if self.local_layers is None else self.local_layers
        self.local_layers = list(given) if isinstance(given, list | tuple) else [given]
        if not all(hasattr(type(layer), "trainable_weights") for layer in self.local_layers):
            raise self.bad_argument(
                f"local_layers is {given!r}. Pass a Keras layer or a list of them."
            )


class LocalVariables:
    """The variables that each rank keeps to itself, whose gradients are not reduced."""

    def __init__(self, plan: ReductionPlan) -> None:
        self._variables: list[Any] = []
        self._layers = plan.local_layers  # their weights may be made later

    def add(self, variable: Any) -> None:
        self._variables.append(variable)

    def among(self, variables: Iterable[Any]) -> list[bool]:
        """Whether each of `variables` is local."""
        weights = (weight for layer in self._layers for weight in layer.trainable_weights)
        local = {id(identity(variable)) for variable in (*self._variables, *weights)}
        return [id(identity(variable)) in local for variable in variables]
