"""The base of modules that hold shards."""

from typing import Any, TypeVar

import torch
from torch import nn

from hvd._common import explain
from hvd.parallel._base.clipping import guard_clipping
from hvd.torch._sharding import (
    MARK,
    Placement,
    Siblings,
    check_own,
    guard_shards,
    mark,
    mark_for,
    place,
    unmarked,
)

M = TypeVar("M", bound="ShardedModule")


class ShardedModule(nn.Module):
    """Keeps its tensors' placements known, though moves, copies and ties replace the tensors."""

    def __init__(self) -> None:
        nn.Module.__init__(self)  # and not a subclass's nn.Linear, which would allocate
        self._placements: dict[str, Placement] = {}

    @classmethod
    def _blank(cls: type[M]) -> M:
        """An instance without weights, for a caller that has them already."""
        module = cls.__new__(cls)
        ShardedModule.__init__(module)
        return module

    def _hold(self, name: str, shard: torch.Tensor, placement: Placement) -> None:
        """Make `shard` a parameter, if it is one, or else a buffer."""
        if isinstance(shard, nn.Parameter):
            self.register_parameter(name, shard)
        else:
            self.register_buffer(name, shard)
        # A layer in one partition is an ordinary one.
        if placement.group.size > 1 or placement.group.siblings is Siblings.NONE:
            self._placements[name] = placement
        self._place_all()

    def __setattr__(self, name: str, value: Any) -> None:
        placement = vars(self).get("_placements", {}).get(name)
        if placement is not None and isinstance(value, torch.Tensor):
            if value.shape != placement.shard_shape():
                problem = (
                    f"{name} is a shard of shape {placement.shard_shape()}, and was assigned one "
                    f"of {tuple(value.shape)}. Set full tensors with load_full_state_dict."
                )
                raise ValueError(explain(type(self).__name__, problem))
            _place(value, placement)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._place_all()

    def _apply(self: M, *args: Any, **kwargs: Any) -> M:
        super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        self._place_all()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, placement in self._placements.items():
            if prefix + name in destination and not keep_vars:
                mark(destination[prefix + name], placement)
            if hasattr(destination, "_metadata"):
                destination._metadata.setdefault(prefix[:-1], {})[MARK] = mark_for(placement)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any, **kwargs: Any
    ) -> None:
        mend = "Save with full_state_dict, and load with load_full_state_dict."
        for name, placement in self._placements.items():
            if (key := prefix + name) in state_dict:
                saved = getattr(state_dict[key], MARK, None) or local_metadata.get(MARK)
                check_own(key, saved, placement, mend)
                if getattr(state_dict[key], "shape", None) == placement.shard_shape():
                    self._loaded(name, is_own=saved is not None)
                if not isinstance(state_dict[key], nn.Parameter):  # which `assign` would adopt
                    state_dict[key] = unmarked(state_dict[key])  # in torch's copy of the dict
        load: Any = super()._load_from_state_dict
        load(state_dict, prefix, local_metadata, *args, **kwargs)

    def _loaded(self, name: str, is_own: bool) -> None:
        """Told of each shard that is loaded, and whether it is known to be this rank's."""

    def _place_all(self) -> None:
        for name, placement in self._placements.items():
            guard_shards()
            guard_clipping()
            shard = getattr(self, name, None)
            if shard is not None:
                _place(shard, placement)


def _place(shard: torch.Tensor, placement: Placement) -> None:
    """A buffer, which only hvd computes with, keeps its class."""
    (mark if isinstance(shard, nn.Parameter) else place)(shard, placement)


def unmarked_metadata(state: object) -> dict[str, dict[str, Any]]:
    """A state dict's metadata, such as its modules' versions, for tensors that are whole."""
    return {
        module: {key: value for key, value in entries.items() if key != MARK}
        for module, entries in (getattr(state, "_metadata", None) or {}).items()
    }
