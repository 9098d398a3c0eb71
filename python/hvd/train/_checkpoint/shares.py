"""Which share of each tensor this rank holds, and which ranks hold the same."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from hvd import _runtime
from hvd._process_set import ProcessSet, global_process_set
from hvd._storage import Unfit
from hvd.torch._sharding import Siblings, placement_of, replicas_of
from hvd.train._checkpoint.blocks import Block
from hvd.train._checkpoint.pieces import Share, Writer
from hvd.train._checkpoint.plain import Json

Store = Callable[[Tensor, str], Json]


def share_of(tensor: Tensor) -> Share:
    """Of a model's parameter or buffer."""
    placement = placement_of(tensor)
    if placement is None:
        return Share.whole(tensor.shape)
    group = placement.group
    if group.siblings is Siblings.NONE and group.size != _runtime.size():
        raise Unfit(
            f"a table is split among ranks {list(group.ranks)} alone, but a checkpoint holds one "
            "model for all ranks. Use the tables' own save and load."
        )
    return Share(placement.shape, Block.of(placement))


def store_whole(writer: Writer, holders: ProcessSet | None = global_process_set) -> Store:
    """For a tensor that all of `holders` have, or with None this rank alone."""
    return lambda tensor, key: writer.add(tensor, key, Share.whole(tensor.shape), holders)


def store_like(writer: Writer, entry: object) -> Store:
    """For a tensor that lies on the ranks as this entry of the model does."""
    if not isinstance(entry, Tensor) or placement_of(entry) is None:
        return store_whole(writer)
    holders = replicas_of(entry, global_process_set)
    return partial(writer.add, share=share_of(entry), holders=holders)
