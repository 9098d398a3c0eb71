"""What the parallel layers share: a weight in shards, and a group that must agree."""

import functools
import math
from typing import Any, TypeVar

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hvd.parallel._adapters import guard_adapters
from hvd.parallel._base import (
    Origin,
    ShardedModule,
    agreement,
    giving_back,
    guard_activations,
    primitives,
)
from hvd.torch._sharding import MARK, Placement, mark

L = TypeVar("L", bound="ParallelLayer")

_materialised: Any = WeakIdKeyDictionary()  # what has replaced each weight on the meta device


class ParallelLayer(ShardedModule):
    weight: torch.Tensor
    name: str | None
    placement: Placement
    _origin: Origin | None = None  # of a weight that the members have yet to compare

    def _label(self) -> str:
        return self.name or type(self).__name__

    def _note(self, shared: torch.Tensor | None = None) -> None:
        """Have the group's next exchange check the weight if it is new, and the `shared` input."""
        group = self.placement.group
        if group.size == 1:
            return
        if shared is not None:
            agreement.note_input(group, self._label(), shared)
        if self._origin is not None:
            label = self.name or f"{type(self).__name__}{self.placement.shape}"
            done = functools.partial(setattr, self, "_origin", None)
            agreement.note_weight(group, label, self.weight, self._origin, done)

    def _reduce(self, partial: torch.Tensor) -> torch.Tensor:
        group = self.placement.group
        return giving_back(primitives.reduce(partial, group, self._exchange), group)

    def _gather(self, part: torch.Tensor) -> torch.Tensor:
        whole = primitives.gather(part, self.placement, self._exchange)
        return giving_back(whole, self.placement.group)

    def _exchange(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return agreement.exchange(*args, training=self.training, **kwargs)

    def _place_all(self) -> None:
        guard_adapters()
        if self._placements:
            guard_activations()
        super()._place_all()

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """A full tensor is cut, such as an embedding that PEFT has saved with an adapter."""
        for name, placement in self._placements.items():
            value = state_dict.get(prefix + name)
            if getattr(value, "shape", None) == placement.shape and not hasattr(value, MARK):
                state_dict[prefix + name] = mark(placement.take(value.detach()), placement)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _loaded(self, name: str, is_own: bool) -> None:
        if name == "weight":
            self._origin = "own" if is_own else "unknown"

    def _apply(self: L, *args: Any, **kwargs: Any) -> L:
        before = self._parameters.get("weight")
        was_meta = before is not None and before.is_meta
        super()._apply(*args, **kwargs)
        if was_meta and self._placements and not self.weight.is_meta:  # to_empty
            self._origin = "empty"
            self.weight.detach().fill_(math.nan)
            if self.weight is not before:  # torch would leave tied weights untied
                self.weight = _materialised.setdefault(before, self.weight)
        return self
