"""Keeping a model's collectives in step when ranks run out of batches at different times."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from hvd import _runtime
from hvd._common import explain
from hvd.parallel import ShardedEmbeddingTables
from hvd.torch import SyncBatchNorm, _join_context
from hvd.torch._sharding import placement_of


class JoinContext:
    """The norms, tables and parallel layers that run collectives in the model's present mode."""

    def __init__(self, operation: str, model: nn.Module) -> None:
        norms = [m for m in model.modules() if isinstance(m, SyncBatchNorm) and m._needs_peers()]
        self.tables = tables_in(model)
        placements = filter(None, map(placement_of, model.parameters()))
        self.groups = list(dict.fromkeys(placement.group for placement in placements))
        self.copies = max((group.size for group in self.groups), default=1)  # of each batch
        # A tensor-parallel group runs out of batches together, and so needs no dummy batch.
        self.needs_dummies = bool(norms or self.tables) and _runtime.size() > 1
        self.has_collectives = self.needs_dummies or bool(self.groups)
        self.own_buffers = {buffer for part in (*norms, *self.tables) for buffer in part.buffers()}
        for placement in filter(None, map(placement_of, self.own_buffers)):
            if placement.group.size != _runtime.size():
                problem = (
                    f"the tables are split among ranks {list(placement.group.ranks)} alone. Leave "
                    "out their process_set, since the loops train one model on all ranks."
                )
                raise ValueError(explain(operation, problem))

    @contextmanager
    def entered(self, absent: bool) -> Iterator[None]:
        """Around a forward or backward pass. If `absent`, this rank only serves the others."""
        with ExitStack() as stack:
            stack.enter_context(_join_context.entered(_join_context.Context(absent, self.copies)))
            for tables in self.tables:
                stack.enter_context(tables.register_forward_hook(_shield))
                if absent:
                    stack.enter_context(tables.idle())
            yield

    def scale_gradients(self, factor: float) -> None:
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
