"""A pass over the data in *micro-batches*, to each of which a replica brings at most one batch.

All ranks go through the same micro-batches until none has a batch left. Each costs one allreduce of
four numbers, and one allgather of two more if the model runs collectives.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvd import _collectives
from hvd._collectives import all_or_none
from hvd._common import explain, ops
from hvd._process_set import global_process_set
from hvd.exceptions import RankError
from hvd.torch._sharding import broadcast_onto, first_gpu
from hvd.train._loop.batches import copy_batch, iterate_batches
from hvd.train._loop.join_context import JoinContext
from hvd.train._loop.replicas import Replicas, checked_result
from hvd.train._loop.triggers import Triggers


class ReplicaLoss(NamedTuple):
    """The outcome of one replica's share of a micro-batch."""

    slot: int
    loss: Tensor
    examples: float  # 0 for a dummy batch


class MicroBatch(NamedTuple):
    losses: list[ReplicaLoss]
    total: float  # the counts of all ranks, more than 0


class MicroBatches:
    """Iterating runs the forward passes. Micro-batches without an example are left out."""

    def __init__(
        self, operation: str, replicas: Replicas, batches: Iterable[Any], triggers: Triggers
    ) -> None:
        self._operation = operation
        self._replicas = replicas
        self._batches = itertools.chain(iterate_batches(operation, batches))  # stays exhausted
        self._triggers = triggers
        self._taken = 0  # of this rank's batches
        self._has_run_out = False
        self.join_context = JoinContext(operation, replicas.model)
        self._dummy: list[Any] = []  # the dummy batch, once there is one
        self._loss_sums: list[Any] = [0.0] * len(replicas)  # each stays on its device
        self._total = 0.0
        self.own_count = 0.0
        self.earlier_examples = 0.0  # those of the run that this one resumes

    @property
    def examples(self) -> float:
        """How many all ranks have seen so far, with those of a tensor-parallel group once."""
        return self._total / self.join_context.copies

    def __iter__(self) -> Iterator[MicroBatch]:
        while True:
            batches = self._take(len(self._replicas))
            results = [self._forward(slot, batches) for slot in range(self._slots(batches))]
            losses, tally = self._tally(results, len(batches))
            if not tally.batches:
                return
            if tally.examples:
                self._total += tally.examples
                yield MicroBatch(losses, tally.examples)

    def backward(self, losses: list[ReplicaLoss], weight: float) -> None:
        """Backpropagate each replica's loss, times its count and `weight`."""
        if not self.join_context.has_collectives:
            # In one call, so that autograd runs the devices side by side.
            if weighted := [loss * (count * weight) for _, loss, count in losses if count]:
                torch.autograd.backward(weighted)
            return
        for slot, loss, count in losses:  # in the same order on all ranks
            with self.join_context.entered(absent=not count):
                if count:
                    (loss * (count * weight)).backward()
                elif loss.requires_grad:
                    with self._replicas.discarding(slot):
                        loss.backward(torch.zeros_like(loss))

    def mean_loss(self) -> float:
        """Over all ranks' examples, or NaN without any."""
        own = np.array(sum(map(float, self._loss_sums)), np.float64)
        total = _collectives.allreduce(own, name=f"{self._operation}.loss", op=ops.Sum)
        return float(total) / self._total if self._total else math.nan

    def state(self) -> dict[str, Any]:
        """This rank's, between two steps."""
        return {
            "taken": self._taken,
            "has_run_out": self._has_run_out,
            "loss_sums": list(map(float, self._loss_sums)),
            "total": self._total,
            "own_count": self.own_count,
            "buffers": self._replicas.mirrored_buffers(),
        }

    def skip_to(self, state: dict[str, Any]) -> None:
        """Read the batches that had been taken by then, and go on with its sums."""
        taken, termination = state["taken"], self._triggers.termination
        self._slots(self._take(min(len(self._replicas), taken)))  # which sets the dummy batch
        while self._taken < taken and not self._has_run_out and not termination.is_pending:
            self._take(1)
        termination.end_if_signalled()
        if state["has_run_out"]:
            self._take(1)  # a sampler may draw numbers as it ends
        with all_or_none(self._operation):
            if self._taken != taken:
                problem = (
                    f"the checkpoint is from after batch {taken} of an epoch that now has "
                    f"{'more' if self._taken > taken else self._taken}. Pass the same batches, or "
                    "use load_checkpoint and give fit another folder."
                )
                raise ValueError(explain(self._operation, problem))
        for slot, loss_sum in enumerate(state["loss_sums"]):
            self._loss_sums[slot % len(self._replicas)] += loss_sum
        self._total, self.own_count = state["total"], state["own_count"]
        self.earlier_examples = self.examples
        self._replicas.restore_buffers(state["buffers"])

    def _take(self, count: int) -> list[Any]:
        batches = list(itertools.islice(self._batches, count))
        self._taken += len(batches)
        self._has_run_out |= len(batches) < count
        return batches

    def _slots(self, batches: list[Any]) -> int:
        """How many replicas run in this micro-batch, those with a dummy batch included."""
        if not self.join_context.has_collectives:
            return len(batches)
        own = np.array([[len(batches), len(self._replicas)]])
        held, devices = _collectives.allgather(own, f"{self._operation}.batches").T.tolist()
        if min(devices) != max(devices):
            problem = f"the ranks have {devices} devices. This model needs as many on each."
            raise ValueError(explain(self._operation, problem))
        self._check_groups(held)
        if not self.join_context.needs_dummies:
            return len(batches)
        if not self._dummy and any(held):
            self._dummy = [copy_batch(batch) for batch in batches[:1]]
            if not all(held):
                donor, model = held.index(max(held)), self._replicas.model
                gpu = first_gpu([*self._replicas.devices, *model.parameters(), *model.buffers()])
                lent = broadcast_onto(gpu, self._dummy, donor, f"{self._operation}.dummy")
                self._dummy = self._dummy or lent
        return int(max(held))

    def _check_groups(self, held: list[int]) -> None:
        groups = self.join_context.groups
        if not groups or min(held) == max(held):
            return
        uneven = [g.ranks for g in groups if len({held[rank] for rank in g.ranks}) > 1]
        with all_or_none(self._operation):
            if uneven:
                problem = (
                    f"ranks {list(uneven[0])} share a parallel layer, but only some have run out "
                    "of batches. Pass the same batches on all of them."
                )
                raise ValueError(explain(self._operation, problem))

    def _forward(self, slot: int, batches: list[Any]) -> Any:
        absent = slot >= len(batches)
        with self.join_context.entered(absent):
            if not absent:
                return self._replicas.forward(slot, batches[slot])
            gpu = next((p.device for p in self._replicas.model.parameters() if not p.is_cpu), None)
            batch = copy_batch(self._dummy[0], gpu)
            return self._replicas.forward_dummy(slot, batch, self.join_context.own_buffers)

    def _tally(self, results: list[Any], batches: int) -> tuple[list[ReplicaLoss], "_Tally"]:
        losses, name = [], f"{self._operation}.tally"
        with _collectives.failing("allreduce", name, global_process_set):
            for slot, result in enumerate(results):
                loss, count = checked_result(self._operation, result)
                losses.append(ReplicaLoss(slot, loss, count if slot < batches else 0.0))
        examples = sum(each.examples for each in losses)
        own = np.array(_Tally(batches, examples, *self._triggers.votes()), float)
        try:
            tally = _Tally(*_collectives.allreduce_(own, name=name, op=ops.Sum).tolist())
        except RankError as error:
            raise _collectives.as_raised(self._operation, error) from None
        self._triggers.count(tally.saves, tally.ends)
        for slot, loss, count in losses:
            if count:
                self._loss_sums[slot] += loss.detach().double() * count
                self.own_count += count
        return losses, tally


class _Tally(NamedTuple):
    batches: float
    examples: float
    saves: float
    ends: float
