"""The parts of a model that exchange data with other ranks: norms, tables and parallel layers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from hvd import _runtime
from hvd._common import explain
from hvd.parallel import ShardedEmbeddingTables
from hvd.torch import SyncBatchNorm, _join_context
from hvd.torch._sharding import placement_of


class Cooperation:
    """Those of a model in its present mode."""

    def __init__(self, operation: str, model: nn.Module) -> None:
        norms = [m for m in model.modules() if isinstance(m, SyncBatchNorm) and m._needs_peers()]
        self.tables = tables_in(model)
        placements = filter(None, map(placement_of, model.parameters()))
        self.groups = list(dict.fromkeys(placement.group for placement in placements))
        self.copies = max((group.size for group in self.groups), default=1)  # of each batch
        # The members of a layer's group run out of batches together, and so need no stand-in.
        self.needs_stand_ins = bool(norms or self.tables) and _runtime.size() > 1
        self.exists = self.needs_stand_ins or bool(self.groups)
        self.own_buffers = {buffer for part in (*norms, *self.tables) for buffer in part.buffers()}
        for placement in filter(None, map(placement_of, self.own_buffers)):
            if placement.group.size != _runtime.size():
                problem = (
                    f"the tables are split among ranks {list(placement.group.ranks)} alone. Leave "
                    "out their process_set, since the loops train one model on all ranks."
                )
                raise ValueError(explain(operation, problem))

    @contextmanager
    def playing(self, absent: bool) -> Iterator[None]:
        """Around a forward or backward pass. If `absent`, this rank only serves the others."""
        with ExitStack() as stack:
            stack.enter_context(_join_context.playing(_join_context.Role(absent, self.copies)))
            for tables in self.tables:
                stack.enter_context(tables.register_forward_hook(_shield))
                if absent:
                    stack.enter_context(tables.idle())
            yield

    def scale_gradients(self, factor: float) -> None:
        if factor != 1:
            for shard in (shard for tables in self.tables for shard in tables.shards):
                rows, values = shard.gradients()
                shard.set_gradients(rows, values * factor)


def tables_in(model: nn.Module) -> list[ShardedEmbeddingTables]:
    return [module for module in model.modules() if isinstance(module, ShardedEmbeddingTables)]


def _shield(module: nn.Module, inputs: object, outputs: dict[str, Tensor]) -> None:
    """A mean over no examples is NaN, and so is its gradient even at weight zero."""
    for vectors in outputs.values():
        if vectors.requires_grad:
            vectors.register_hook(
                lambda g: torch.zeros_like(g) if _join_context.current.absent else None
            )
