"""Linear layers whose weight is split by output or by input features."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn import functional

from hvd._common import explain
from hvd._process_set import ProcessSet
from hvd.parallel._base import (
    agreement,
    as_plain,
    as_split,
    building,
    checking,
    div_shares,
    initial,
    primitives,
    shared_copy,
    summing_parts,
    whole_number,
)
from hvd.parallel._layer import ParallelLayer
from hvd.torch._sharding import Placement


class ParallelLinear(ParallelLayer, nn.Linear):
    """What the two layers share. `weight` is a shard of torch's [out_features, in_features].

    It is an nn.Linear so that code which looks for those, as to initialise them, passes over none.
    """

    _SPLIT_DIM: ClassVar[int]

    def reset_parameters(self) -> None:
        """Draw a Xavier-uniform weight, and zero the bias."""
        initial.fill_xavier(self.weight, self.placement)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return (
            f"size=({self.in_features}, {self.out_features}), bias={self.bias is not None}, "
            f"num_partitions={self.placement.group.size}"
        )

    def _build(
        self,
        size: Any,
        count: int,
        process_set: ProcessSet | None,
        attrs: tuple[Any, Any],
        name: str | None,
        **factory: Any,
    ) -> None:
        label, (param_attr, bias_attr) = name or type(self).__name__, attrs
        with building(label, count, process_set) as (group, same):
            if not hasattr(size, "__len__") or len(size) != 2:
                problem = f"size is {size!r}. Pass (in_features, out_features)."
                raise ValueError(explain(label, problem))
            inputs, outputs = (whole_number(label, "a number of features", n) for n in size)
            same |= {"size": (inputs, outputs), "having a bias": bias_attr is not False}
            shape, dim = (outputs, inputs), self._SPLIT_DIM
            placement = Placement(shape, dim, div_shares([shape[dim]], group.size), group)
            weight = nn.Parameter(torch.empty(placement.shard_shape(), **factory))
            bias = None if bias_attr is False else nn.Parameter(weight.new_zeros(len(weight)))
            self._adopt(weight, bias, placement, name)
            if param_attr is None:
                initial.fill_xavier(weight, placement)
            else:
                initial.fill_given(label, "param_attr", weight, placement, param_attr)
            if bias is not None and bias_attr is not None and bias_attr is not True:
                initial.fill_given(label, "bias_attr", bias, self._bias_placement(), bias_attr)

    def _adopt(
        self,
        weight: nn.Parameter,
        bias: nn.Parameter | None,
        placement: Placement,
        name: str | None,
    ) -> None:
        self.name, self.placement = name, placement
        # A converted layer keeps its original's layout, so their state dicts agree.
        self._transposed = placement.dim != self._SPLIT_DIM
        self.out_features, self.in_features = placement.shape[:: -1 if self._transposed else 1]
        self._hold("weight", weight, placement)
        bias_placement = self._bias_placement()
        if bias is None or bias_placement is None:
            self.register_parameter("bias", bias)
        else:
            self._hold("bias", bias, bias_placement)

    def _bias_placement(self) -> Placement | None:
        return None

    def _matrix(self) -> torch.Tensor:
        return self.weight.t() if self._transposed else self.weight

    def _own_part(self, whole: torch.Tensor, dim: int) -> torch.Tensor:
        """Of a tensor with all of the split features along `dim`, those of a split activation."""
        return replace(self.placement, dim=dim).take(whole)

    def _check(self, input: torch.Tensor, width: int) -> None:
        if input.shape[-1:] != (width,):
            problem = f"the input has shape {tuple(input.shape)}. Its last size must be {width}."
            raise ValueError(explain(self._label(), problem))


class ColumnParallelLinear(ParallelLinear):
    """An `nn.Linear` of `size` = (in_features, out_features), split by output features.

    All members of a group pass the same input. Each gets the whole output, or without `gather_out`
    its own features, which suit a `RowParallelLinear` with `input_is_parallel`. Shards are those of
    `torch.tensor_split`, and may be empty. `ColumnParallelLiner`, PaddleNLP's spelling, is an
    alias.

    - The group is `num_partitions` consecutive ranks, and all ranks build the layer together. Or it
      is `process_set`, whose members alone need to.
    - By default the weight is Xavier-uniform and the bias zero, and no rank draws the whole matrix.
    - `param_attr` and `bias_attr` are the full tensor, in torch's layout [out_features,
      in_features], or an initialiser such as `nn.init.orthogonal_`. That fills a full tensor, which
      each rank holds on its host for the moment. `bias_attr=False` means no bias.
    - `name` appears in errors.

    Cost: one allgather if it gathers, and one allreduce in backward, which column layers with the
    same input share.
    """

    _SPLIT_DIM = 0

    def __init__(
        self,
        size: tuple[int, int],
        num_partitions: int = 1,
        gather_out: bool = True,
        param_attr: Any = None,
        bias_attr: Any = None,
        name: str | None = None,
        *,
        process_set: ProcessSet | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.gather_out = gather_out
        attrs = param_attr, bias_attr
        self._build(size, num_partitions, process_set, attrs, name, device=device, dtype=dtype)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """All output features, or without `gather_out` this rank's."""
        if self.gather_out:
            return self._all_features(input)
        own = self._own_features(input)  # nobody waits for this rank here
        return as_split(own) if self.training and self.placement.group.size > 1 else own

    def _all_features(self, input: torch.Tensor) -> torch.Tensor:
        with checking(self.placement.group, "allgather", grouped=True):
            own = self._own_features(input)
        return self._gather(as_plain(own))

    def _own_features(self, input: torch.Tensor) -> torch.Tensor:
        self._check(input, self.in_features)
        self._note(input)
        shared = shared_copy(input, self.placement.group)
        return functional.linear(shared, self._matrix(), self.bias)

    def _up_projection(self, factor: nn.Linear, hidden: torch.Tensor) -> torch.Tensor:
        """What an adapter's whole second `factor` adds to this layer's output."""
        group = self.placement.group
        agreement.note_input(group, f"{self._label()}'s adapter", hidden)
        if self.gather_out:
            return functional.linear(hidden, factor.weight)
        own = self._own_part(primitives.copy(factor.weight, group), 0)
        return functional.linear(primitives.copy(hidden, group), own)

    def _bias_placement(self) -> Placement:
        return bias_placement(self.placement)


class RowParallelLinear(ParallelLinear):
    """An `nn.Linear` of `size` = (in_features, out_features), split by input features.

    All members of a group pass the same input, or with `input_is_parallel` their own features of
    it. Each gets the whole output, and holds the whole bias. The other arguments are those of
    `ColumnParallelLinear`. `RowParallelLiner`, PaddleNLP's spelling, is an alias.

    Cost: one allreduce, and one allgather in backward unless the input is parallel.
    """

    _SPLIT_DIM = 1

    def __init__(
        self,
        size: tuple[int, int],
        num_partitions: int = 1,
        input_is_parallel: bool = False,
        param_attr: Any = None,
        bias_attr: Any = None,
        name: str | None = None,
        *,
        process_set: ProcessSet | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.input_is_parallel = input_is_parallel
        attrs = param_attr, bias_attr
        self._build(size, num_partitions, process_set, attrs, name, device=device, dtype=dtype)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """The whole output, on every member."""
        matrix, bias, group = self._matrix(), self.bias, self.placement.group
        with checking(group, "allreduce", grouped=True):
            own = as_plain(input) if group.size > 1 else input
            self._check(own, matrix.shape[1] if self.input_is_parallel else self.in_features)
            if self.input_is_parallel:
                self._note()
                own = summing_parts(own, group, self._label())
            else:
                self._note(own)
                own = primitives.split(own, self.placement)
            partial = functional.linear(own, matrix)
        output = self._reduce(partial)
        # In place, which under autocast also keeps the output's dtype.
        return output if bias is None else output.add_(bias)

    def _down_projection(self, factor: nn.Linear, input: torch.Tensor) -> torch.Tensor:
        """What an adapter's whole first `factor` makes of this layer's input."""
        group, label = self.placement.group, f"{self._label()}'s adapter"
        agreement.note_input(group, label, factor.weight)
        if not self.input_is_parallel:
            return functional.linear(input, factor.weight)
        own = self._own_part(primitives.copy(factor.weight, group), 1)
        return self._reduce(functional.linear(summing_parts(as_plain(input), group, label), own))


def bias_placement(weight: Placement) -> Placement:
    """For the bias that goes with a weight split by output features."""
    return Placement((weight.shape[weight.dim],), 0, weight.shares, weight.group)
