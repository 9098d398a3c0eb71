"""The base of modules that hold shards."""

from typing import Any, TypeVar

import torch
from torch import nn

from hvd._common import explain
from hvd.torch import _patches
from hvd.torch._sharding import Placement, Siblings, place

M = TypeVar("M", bound="ShardedModule")

# In a state dict's metadata, which is saved with it: [the shard's index, the number of shards].
_MARK = "hvd_shard"


class ShardedModule(nn.Module):
    """Keeps its tensors' placements known, though moves, copies and ties replace the tensors."""

    def __init__(self) -> None:
        super().__init__()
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
            _patches.install()  # so that torch.compile leaves the collectives alone
            self._placements[name] = placement
            place(shard, placement)

    def __setattr__(self, name: str, value: Any) -> None:
        placement = vars(self).get("_placements", {}).get(name)
        if placement is not None and isinstance(value, torch.Tensor):
            if value.shape != placement.shard_shape():
                problem = (
                    f"{name} is a shard of shape {placement.shard_shape()}, and was assigned one "
                    f"of {tuple(value.shape)}. Set full tensors with load_full_state_dict."
                )
                raise ValueError(explain(type(self).__name__, problem))
            place(value, placement)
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
        if self._placements and hasattr(destination, "_metadata"):
            destination._metadata.setdefault(prefix[:-1], {})[_MARK] = self._mark()

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Another member's shard often has the right shape, so torch would take it."""
        saved = local_metadata.get(_MARK)
        given = [prefix + name for name in self._placements if prefix + name in state_dict]
        if given and saved is not None and saved != (own := self._mark()):
            problem = (
                f"{given[0]} is shard {saved[0]} of {saved[1]}, and this rank holds shard {own[0]} "
                f"of {own[1]}. Save with full_state_dict, and load with load_full_state_dict."
            )
            raise ValueError(explain("load_state_dict", problem))
        load: Any = super()._load_from_state_dict
        load(state_dict, prefix, local_metadata, *args, **kwargs)

    def _mark(self) -> list[int]:
        group = self._placements["weight"].group
        return [group.index, group.size]

    def _place_all(self) -> None:
        for name, placement in self._placements.items():
            shard = getattr(self, name, None)
            if shard is not None:
                place(shard, placement)


def unmarked_metadata(state: object) -> dict[str, dict[str, Any]]:
    """A state dict's metadata, such as its modules' versions, for tensors that are whole."""
    return {
        module: {key: value for key, value in entries.items() if key != _MARK}
        for module, entries in (getattr(state, "_metadata", None) or {}).items()
    }
