"""The entries of a plan: how `parallelize` splits one submodule."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from hvd._common import explain
from hvd.parallel._base import div_shares, whole_number
from hvd.parallel._embedding import ParallelEmbedding
from hvd.parallel._linear import ColumnParallelLinear, RowParallelLinear, bias_placement
from hvd.torch._sharding import Group, Placement

Placements = dict[str, Placement | None]  # by parameter name; None for one that stays whole
Shards = dict[str, nn.Parameter]


@dataclass(frozen=True)
class ColumnSplit:
    """In a plan: make an `nn.Linear`, or transformers' `Conv1D`, a `ColumnParallelLinear`.

    `fused` says that the output joins several projections, such as Q, K and V: their number, or
    their widths. Each is split on its own. `heads` cuts each into so many equal blocks, which stay
    whole; for grouped-query attention, pass the number of key heads.
    """

    _LAYER: ClassVar[type[ColumnParallelLinear]] = ColumnParallelLinear

    gather_out: bool = True
    fused: int | Sequence[int] = 1
    heads: int | None = None

    def _placements(self, name: str, module: nn.Module, group: Group) -> Placements:
        weight = _matrix_placement(name, module, 0, self.fused, self.heads, group)
        return {"weight": weight, "bias": bias_placement(weight)}

    def _layer(self, name: str, _: nn.Module, shards: Shards, weight: Placement) -> nn.Module:
        layer = self._LAYER._blank()
        layer.gather_out = self.gather_out
        layer._adopt(shards["weight"], shards.get("bias"), weight, name)
        return layer


@dataclass(frozen=True)
class RowSplit:
    """In a plan: make an `nn.Linear`, or transformers' `Conv1D`, a `RowParallelLinear`.

    `heads` is that of the `ColumnSplit` before it.
    """

    input_is_parallel: bool = False
    heads: int | None = None

    def _placements(self, name: str, module: nn.Module, group: Group) -> Placements:
        return {"weight": _matrix_placement(name, module, 1, 1, self.heads, group), "bias": None}

    def _layer(self, name: str, _: nn.Module, shards: Shards, weight: Placement) -> nn.Module:
        layer = RowParallelLinear._blank()
        layer.input_is_parallel = self.input_is_parallel
        layer._adopt(shards["weight"], shards.get("bias"), weight, name)
        return layer


@dataclass(frozen=True)
class VocabSplit:
    """In a plan: make an `nn.Embedding` a `ParallelEmbedding`, with the same options.

    An output layer that is tied to it takes a `ColumnSplit`.
    """

    _LAYER: ClassVar[type[ParallelEmbedding]] = ParallelEmbedding

    @staticmethod
    def _fits(module: nn.Module) -> bool:
        return isinstance(module, nn.Embedding) and type(module).forward is nn.Embedding.forward

    def _placements(self, name: str, module: nn.Module, group: Group) -> Placements:
        if not self._fits(module):
            raise bad_argument(
                f"{name} is a {type(module).__qualname__}. Name a plain nn.Embedding."
            )
        shape = tuple(module.get_parameter("weight").shape)
        return {"weight": Placement(shape, 0, div_shares(shape[:1], group.size), group)}

    def _layer(self, name: str, old: nn.Module, shards: Shards, weight: Placement) -> nn.Module:
        assert isinstance(old, nn.Embedding)
        layer = self._LAYER._blank()
        layer._adopt(shards["weight"], weight, name, old)
        return layer


@dataclass(frozen=True)
class HeadSplit:
    """In a plan: tell an attention module of `heads` heads that it has only this rank's.

    Each of its integer `attributes`, such as a number of heads or their total width, is scaled.
    """

    heads: int
    attributes: Sequence[str]

    def _values(self, name: str, module: nn.Module, group: Group) -> dict[str, int]:
        heads = _checked_heads(name, self.heads, group)
        (own,) = div_shares([heads], group.size)[group.index]
        values = {}
        for attribute in [self.attributes] if isinstance(self.attributes, str) else self.attributes:
            value = getattr(module, attribute, None)
            if not isinstance(value, int) or value % heads:
                raise bad_argument(
                    f"{name}.{attribute} is {value!r}. Name a multiple of {heads} heads."
                )
            values[attribute] = value // heads * len(own)
        return values


LayerStyle = ColumnSplit | RowSplit | VocabSplit
Style = LayerStyle | HeadSplit


def bad_argument(problem: str) -> ValueError:
    return ValueError(explain("parallelize", problem))


def is_linear(module: nn.Module) -> bool:
    """A plain nn.Linear, or GPT-2's Conv1D, whose weight is [in_features, out_features]."""
    kind = type(module)
    is_conv1d = kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")
    return is_conv1d or kind.forward is nn.Linear.forward


def _matrix_placement(
    name: str,
    module: nn.Module,
    dim: int,
    fused: int | Sequence[int],
    heads: int | None,
    group: Group,
) -> Placement:
    """`dim` counts in torch's layout, [out_features, in_features]."""
    if not is_linear(module):
        kind = type(module).__qualname__
        raise bad_argument(f"{name} is a {kind}. Name a plain nn.Linear or Conv1D.")
    if not isinstance(module, nn.Linear):
        dim = 1 - dim
    shape = tuple(module.get_parameter("weight").shape)
    if isinstance(fused, Sequence):
        parts = [whole_number("parallelize", "a fused width", width) for width in fused]
    else:
        count = whole_number("parallelize", "fused", fused)
        parts = [shape[dim] // count] * min(count, shape[dim])
    if sum(parts) != shape[dim] or not parts:
        raise bad_argument(f"fused={fused} does not make up the {shape[dim]} features of {name}.")
    if heads is not None and any(part % _checked_heads(name, heads, group) for part in parts):
        raise bad_argument(f"heads={heads} does not divide the {parts} features of {name}.")
    return Placement(shape, dim, div_shares(parts, group.size, heads), group)


def _checked_heads(name: str, heads: int, group: Group) -> int:
    if whole_number("parallelize", "heads", heads) < group.size:
        raise bad_argument(
            f"{name} has {heads} heads for {group.size} ranks. Use fewer partitions."
        )
    return heads
