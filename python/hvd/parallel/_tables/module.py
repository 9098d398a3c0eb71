"""The module that holds a rank's shards of all tables."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from hvd._collectives import all_or_none
from hvd._common import explain
from hvd._process_set import ProcessSet, global_process_set
from hvd.parallel._base import check_ids, check_rate, checking, named_group
from hvd.parallel._tables import files, patches, rmsprop, scaling
from hvd.parallel._tables.bags import Bags, checked_lengths, pooled
from hvd.parallel._tables.config import Table
from hvd.parallel._tables.lookup import NAME, Request, fetch
from hvd.parallel._tables.shard import TableShard
from hvd.torch._sharding import Siblings


class RMSPropParameters(NamedTuple):
    """One shard of an RMSProp table. Each matrix is [the shard's rows, embedding_dim].

    `gradient_accumulators` has the pending gradients. A row without any is +0.0, and one whose
    gradients summed to zero is -0.0. A load also takes TensorFlow's marker for the former, the
    float32 with bits 0x00000001.
    """

    parameters: torch.Tensor
    ms: torch.Tensor
    mom: torch.Tensor
    gradient_accumulators: torch.Tensor


class ShardedEmbeddingTables(nn.Module):
    """Embedding tables whose rows, and their optimizer state, are split among the ranks.

    `tables` and `features` are those of `configure`; without them, call that later. The rows are
    split over all ranks, or over `process_set`. Tables on different sets are not replicas: each set
    trains its own.

    The tables are buffers, and train by their own `step`. `state_dict()` has this rank's shards,
    without pending gradients. For any optimizer, `shards[table_id]` has `state()`, which is the
    weight and the slots themselves, `gradients()` and `set_gradients(rows, values)`.
    """

    def __init__(
        self,
        tables: Sequence[Table] | None = None,
        features: Mapping[str, str] | None = None,
        *,
        process_set: ProcessSet | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        patches.install()
        self._group = named_group(NAME, process_set or global_process_set, Siblings.NONE)
        self._factory = device, dtype
        self._features: dict[str, int] = {}  # each one's table id
        self._idle = False
        self.shards: Any = nn.ModuleList()  # a TableShard for each table id
        if tables is not None or features is not None:
            self.configure(tables or (), features)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        patches.install()

    def configure(self, tables: Sequence[Table], features: Mapping[str, str] | None = None) -> None:
        """Make the tables, once. A table's id is its position in `tables`.

        `features` maps each feature to its table's name; by default a table is its own feature.
        """
        operation = f"{NAME}.configure"
        with all_or_none(operation, self._group.process_set) as same:
            if self.shards:
                raise RuntimeError(explain(operation, "it has been called. Make another module."))
            numbers = _numbered_features(operation, tables, features)
            shards = [TableShard(table, self._group, *self._factory) for table in tables]
            same["the list of tables"] = [shard.table for shard in shards]
            same["the dtype"] = shards[0].weight.dtype
        self._features = numbers
        self.shards.extend(shards)

    def forward(self, inputs: Mapping[str, torch.Tensor | Bags]) -> dict[str, torch.Tensor]:
        """Each feature's vectors: [*ids.shape, dim] for a tensor of ids, [bags, dim] for `Bags`.

        Every rank brings its own batch to each lookup, and runs backward through it if any does.
        Bad input on one rank, or lookups in different orders, raise on all. A lookup cannot be
        traced, and has no forward-mode derivative.

        Cost: three alltoalls, and one in backward, however many tables there are. A rank asks for
        each distinct id once.
        """
        with checking(self._group, "alltoall"):
            ids, lengths = self._checked(inputs)
            requests = []
            for shard, listed in zip(self.shards, ids, strict=True):
                nothing = shard.weight.new_empty(0, dtype=torch.int64)
                wanted = nothing if self._idle else torch.cat([nothing, *listed.values()])
                requests.append(Request.of(shard, wanted))
        fetched = fetch(self.shards, requests, self._group)
        outputs = {}
        for shard, listed, request, vectors in zip(
            self.shards, ids, requests, fetched, strict=True
        ):
            sizes, positions = list(map(len, listed.values())), request.positions
            if self._idle:  # every id gets one row of zeros, through which backward still passes
                vectors = functional.pad(vectors, (0, 0, 0, 1))
                positions = positions.new_zeros(sum(sizes))
            for feature, rows in zip(listed, positions.split(sizes) if sizes else (), strict=True):
                given = inputs[feature]
                if isinstance(given, Bags):
                    how = lengths[feature], given.weights, given.combiner or shard.table.combiner
                    outputs[feature] = pooled(vectors, rows, *how)
                else:
                    outputs[feature] = functional.embedding(rows.view(given.shape), vectors)
        return {feature: outputs[feature] for feature in inputs}

    @contextmanager
    def idle(self) -> Iterator[None]:
        """Within this, lookups give zeros and touch no rows, while this rank serves the others.

        A rank that has run out of data runs forward and backward on any batch, and then steps.
        """
        before, self._idle = self._idle, True
        try:
            yield
        finally:
            self._idle = before

    def step(
        self,
        learning_rate: float | None = None,
        *,
        learning_rate_factor: float = 1.0,
        gradient_scale: float = 1.0,
    ) -> None:
        """Update each row that was looked up, once, even if its gradient is zero.

        A row's gradient is summed over the backward passes, averaged over the ranks, multiplied by
        `gradient_scale` and then cleared. For this step, `learning_rate` replaces the tables' own,
        and `learning_rate_factor` multiplies it.

        Under a `GradScaler`, gradients are unscaled as they arrive, so `gradient_scale` is refused,
        and the tables must be on all of the optimizer's ranks. The step needs no communication,
        unless the scaler has yet to check the gradients.
        """
        operation = f"{NAME}.step"
        self._check_configured(operation)
        rate = None if learning_rate is None else float(learning_rate)
        factor, scale = float(learning_rate_factor), float(gradient_scale)
        check_rate(operation, "learning_rate", rate or 0)
        check_rate(operation, "learning_rate_factor", factor)
        check_rate(operation, "gradient_scale", scale)
        self._check_intent(operation, scale)
        scaling.check_before_step(self.shards)
        for shard in self.shards:
            shard.step(rate, factor, scale)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients that have gathered since the last step."""
        for shard in self.shards:
            shard.zero_grad()

    def stand_ins(self) -> list[torch.Tensor]:
        """For clipping: a tensor for each table, whose `grad` is what the next step will use.

        Pass them to `parallel.clip_grad_norm_` with the model's parameters, after backward.
        """
        return [shard.stand_in() for shard in self.shards]

    def load_rmsprop_parameters(
        self,
        parameters: Any,
        ms: Any,
        mom: Any,
        gradient_accumulators: Any = None,
        *,
        num_shards: int,
        shard_id: int,
        table_id: int = -1,
        table_name: str = "",
    ) -> None:
        """Copy in this rank's shard of one table. Every rank calls it; if one fails, none loads.

        Name the table by `table_id` or by `table_name`. `num_shards` and `shard_id` are only
        checked against the number of ranks and this one. The matrices are tensors or arrays, as in
        `RMSPropParameters`. With `gradient_accumulators`, a run that stopped between backward and
        the step resumes exactly; without them, no gradients are pending.
        """
        operation = "load_rmsprop_parameters"
        with all_or_none(operation, self._group.process_set) as same:
            self._check_configured(operation)
            where = num_shards, shard_id, table_id, table_name
            shard = rmsprop.chosen_shard(operation, self.shards, *where)
            same["the table"] = shard.table.name
            state = {"parameters": parameters, "ms": ms, "mom": mom}
            matrices, pending = rmsprop.checked(operation, shard, state, gradient_accumulators)
        for target, matrix in zip(shard.state().values(), matrices, strict=True):
            target.copy_(matrix)
        shard.zero_grad()
        if pending is not None:
            shard.accumulate(*pending)

    def retrieve_rmsprop_parameters(
        self, *, num_shards: int, shard_id: int, table_id: int = -1, table_name: str = ""
    ) -> RMSPropParameters:
        """A copy of this rank's shard of one table, as `load_rmsprop_parameters` takes it."""
        operation = "retrieve_rmsprop_parameters"
        self._check_configured(operation)
        where = num_shards, shard_id, table_id, table_name
        shard = rmsprop.chosen_shard(operation, self.shards, *where)
        parameters, ms, mom = (tensor.clone() for tensor in shard.state().values())
        return RMSPropParameters(parameters, ms, mom, rmsprop.to_dense(shard))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write weights, optimizer state and pending gradients to a folder that all ranks share.

        All ranks call it, and each writes its own shards. A save that fails leaves the previous one
        whole. Other files in the folder, such as a checkpoint, are left alone.
        """
        self._check_configured(f"{NAME}.save")
        files.save(self.shards, self._group, folder)

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Read what `save` wrote, at any number of ranks and either sharding.

        All ranks call it, and none holds more than its own shards. If a file is missing, cut or
        altered, or of a later version, all raise and nothing changes.
        """
        self._check_configured(f"{NAME}.load")
        files.load(self.shards, self._group, folder)

    def _check_configured(self, operation: str) -> None:
        if not self.shards:
            raise RuntimeError(explain(operation, "there are no tables yet. Call configure first."))

    def _check_intent(self, operation: str, gradient_scale: float) -> None:
        """Raise where a step could be meant in two ways."""
        if gradient_scale != 1 and any(shard.has_scaled_passes for shard in self.shards):
            problem = (
                f"gradient_scale is {gradient_scale}, and the GradScaler's scale has been divided "
                "out already. Drop gradient_scale, and put any other factor on the loss."
            )
            raise ValueError(explain(operation, problem))
        if any(shard.was_discarded and shard.trains for shard in self.shards):
            problem = (
                "a model's zero_grad() has dropped the tables' gradients. To use them, step before "
                "that call. To drop them, call the tables' own zero_grad()."
            )
            raise RuntimeError(explain(operation, problem))

    def _checked(
        self, inputs: Mapping[str, torch.Tensor | Bags]
    ) -> tuple[list[dict[str, torch.Tensor]], dict[str, torch.Tensor]]:
        """For each table its features' ids, flat; and for each feature with bags, their lengths."""
        self._check_configured(NAME)
        if torch._C._is_tracing() or torch._C._are_functorch_transforms_active():
            problem = "torch.jit.trace and torch.func cannot follow a lookup. Make it outside them."
            raise NotImplementedError(explain(NAME, problem))
        if not isinstance(inputs, Mapping):
            problem = f"got a {type(inputs).__qualname__}. Pass a dict from features to their ids."
            raise TypeError(explain(NAME, problem))
        ids: list[dict[str, torch.Tensor]] = [{} for _ in self.shards]
        lengths = {}
        for feature, given in inputs.items():
            operation = f"{NAME}, feature {feature!r}"
            if feature not in self._features:
                raise ValueError(
                    explain(operation, f"unknown. Pass any of {list(self._features)}.")
                )
            shard = self.shards[self._features[feature]]
            own = given.ids if isinstance(given, Bags) else given
            check_ids(operation, "the ids", own, shard.table.num_embeddings)
            if isinstance(given, Bags):
                lengths[feature] = checked_lengths(operation, given)
            ids[self._features[feature]][feature] = own.reshape(-1).to(shard.weight.device)
        return ids, lengths


def _numbered_features(
    operation: str, tables: Sequence[Table], features: Mapping[str, str] | None
) -> dict[str, int]:
    if not isinstance(tables, Sequence) or not all(isinstance(table, Table) for table in tables):
        raise TypeError(explain(operation, f"tables is {tables!r}. Pass a list of Table."))
    numbers = {table.name: number for number, table in enumerate(tables)}
    if not tables or len(numbers) < len(tables):
        problem = f"the tables are {[t.name for t in tables]}. Pass one or more, each name once."
        raise ValueError(explain(operation, problem))
    if features is None:
        return numbers
    for feature, name in features.items():
        if name not in numbers:
            problem = f"feature {feature!r} uses the table {name!r}. Name one of {list(numbers)}."
            raise ValueError(explain(operation, problem))
    return {feature: numbers[name] for feature, name in features.items()}
