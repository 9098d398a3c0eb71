"""Which share of each tensor this rank holds, and which rank writes it."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from hvd import _runtime
from hvd._process_set import global_process_set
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


def is_first_replica(tensor: Tensor) -> bool:
    """Whether no lower rank holds the same share of a model's parameter or buffer."""
    replicas = replicas_of(tensor, global_process_set)
    return replicas is None or replicas.rank() == 0


def store_whole(writer: Writer, *, writes: bool) -> Store:
    return lambda tensor, key: writer.add(tensor, key, Share.whole(tensor.shape), writes=writes)


def store_like(writer: Writer, model_tensor: Tensor) -> Store:
    """For a tensor that lies on the ranks as `model_tensor` does."""
    return partial(writer.add, share=share_of(model_tensor), writes=is_first_replica(model_tensor))
