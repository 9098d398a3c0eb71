"""The two kinds of layer that only a Hugging Face model's plan asks for, and the plan's entries."""

from dataclasses import dataclass, replace

from torch import Tensor, nn

from hvd.parallel._base import as_split, primitives
from hvd.parallel._embedding import ParallelEmbedding
from hvd.parallel._linear import ColumnParallelLinear, bias_placement
from hvd.parallel._styles import ColumnSplit, Placements, RowSplit, Shards, VocabSplit
from hvd.torch._sharding import Group, Placement

Heads = tuple[range, ...]  # each member's


class WordEmbedding(ParallelEmbedding, nn.Embedding):
    """It is an nn.Embedding for PEFT's sake, and may scale its vectors, as Gemma's does."""

    def forward(self, input: Tensor) -> Tensor:
        vectors, scale = super().forward(input), getattr(self, "embed_scale", None)
        if scale is None:
            return vectors
        return vectors * (scale.to(vectors.dtype) if isinstance(scale, Tensor) else scale)


class SharedHeadsLinear(ColumnParallelLinear):
    """Keys or values for more ranks than they have heads, so that several need the same head.

    No row of the weight lies twice, so optimizers, clipping and checkpoints need no case for copies
    within a group. The members gather the output, which is narrow, and each keeps its head.
    Cost: one more allgather, and one allreduce in backward.
    """

    _kept: range  # the features of this rank's head

    def forward(self, input: Tensor) -> Tensor:
        whole = self._all_features(input)
        if self.gather_out:
            return whole
        kept = self._own_part(primitives.copy(whole, self.placement.group), whole.ndim - 1)
        return as_split(kept) if self.training else kept

    def _own_part(self, whole: Tensor, dim: int) -> Tensor:
        return whole.narrow(dim, self._kept.start, len(self._kept)).contiguous()


@dataclass(frozen=True)
class WordSplit(VocabSplit):
    _LAYER = WordEmbedding

    @staticmethod
    def _fits(module: nn.Module) -> bool:
        name = type(module).__name__
        is_scaled = name.endswith("ScaledWordEmbedding") and hasattr(module, "embed_scale")
        return VocabSplit._fits(module) or (isinstance(module, nn.Embedding) and is_scaled)

    def _layer(self, name: str, old: nn.Module, shards: Shards, weight: Placement) -> nn.Module:
        layer = super()._layer(name, old, shards, weight)
        for key, buffer in old.named_buffers():
            layer.register_buffer(key, buffer, persistent=False)
        return layer


@dataclass(frozen=True)
class KeySplit(ColumnSplit):
    """Each member keeps the head that `owned` gives it."""

    _LAYER = SharedHeadsLinear

    owned: Heads = ()

    def _layer(self, name: str, old: nn.Module, shards: Shards, weight: Placement) -> nn.Module:
        layer = super()._layer(name, old, shards, weight)
        assert isinstance(layer, SharedHeadsLinear)
        (layer._kept,) = _by_heads(weight, self.owned).ranges
        return layer


@dataclass(frozen=True)
class QuerySplit(ColumnSplit):
    """Each member holds the heads that `owned` gives it."""

    owned: Heads = ()

    def _placements(self, name: str, module: nn.Module, group: Group) -> Placements:
        weight = _by_heads(super()._placements(name, module, group)["weight"], self.owned)
        return {"weight": weight, "bias": bias_placement(weight)}


@dataclass(frozen=True)
class OutputSplit(RowSplit):
    """The row layer that goes with a QuerySplit."""

    owned: Heads = ()

    def _placements(self, name: str, module: nn.Module, group: Group) -> Placements:
        weight = _by_heads(super()._placements(name, module, group)["weight"], self.owned)
        return {"weight": weight, "bias": None}


def _by_heads(placement: Placement | None, owned: Heads) -> Placement:
    assert placement is not None
    width = placement.shape[placement.dim] // owned[-1].stop
    shares = tuple((range(heads.start * width, heads.stop * width),) for heads in owned)
    return replace(placement, shares=shares)
