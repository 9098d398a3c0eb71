"""A pass over the batches in *rounds*, in each of which every replica takes at most one batch.

All ranks go through the same rounds until none has a batch left. A round costs one allreduce of
three numbers, and one allgather of two more if the model runs collectives.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvd import _collectives
from hvd._common import explain, ops
from hvd.train._loop.batches import copied, iterator
from hvd.train._loop.join_context import Cooperation
from hvd.train._loop.replicas import Replicas, checked_result
from hvd.train._together import together


class Turn(NamedTuple):
    """One replica's forward pass."""

    slot: int
    loss: Tensor
    examples: float  # 0 for a stand-in


class Round(NamedTuple):
    turns: list[Turn]
    total: float  # the counts of all ranks, more than 0


class Rounds:
    """Iterating runs the forward passes. Rounds without an example are left out."""

    def __init__(self, operation: str, replicas: Replicas, batches: Iterable[Any]) -> None:
        self._operation = operation
        self._replicas = replicas
        self._batches = itertools.chain(iterator(operation, batches))  # stays exhausted
        self.cooperation = Cooperation(operation, replicas.model)
        self._spare: list[Any] = []  # the batch that stands in, once there is one
        self._loss_sums: list[Any] = [0.0] * len(replicas)  # each stays on its device
        self._total = 0.0
        self.own_count = 0.0

    @property
    def examples(self) -> float:
        """How many all ranks have seen so far, with those of a tensor-parallel group once."""
        return self._total / self.cooperation.copies

    def __iter__(self) -> Iterator[Round]:
        while True:
            batches = list(itertools.islice(self._batches, len(self._replicas)))
            results = [self._forward(slot, batches) for slot in range(self._slots(batches))]
            turns, tally = self._tally(results, len(batches))
            if not tally.batches:
                return
            if tally.examples:
                self._total += tally.examples
                yield Round(turns, tally.examples)

    def backward(self, turns: list[Turn], weight: float) -> None:
        """Backpropagate each turn's loss, times its count and `weight`."""
        if not self.cooperation.exists:
            # In one call, so that autograd runs the devices side by side.
            if losses := [turn.loss * (turn.examples * weight) for turn in turns if turn.examples]:
                torch.autograd.backward(losses)
            return
        for slot, loss, count in turns:  # in the same order on all ranks
            with self.cooperation.playing(absent=not count):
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

    def _slots(self, batches: list[Any]) -> int:
        """How many replicas run in this round, stand-ins included."""
        if not self.cooperation.exists:
            return len(batches)
        own = np.array([[len(batches), len(self._replicas)]])
        held, devices = _collectives.allgather(own, f"{self._operation}.batches").T.tolist()
        if min(devices) != max(devices):
            problem = f"the ranks have {devices} devices. This model needs as many on each."
            raise ValueError(explain(self._operation, problem))
        self._check_groups(held)
        if not self.cooperation.needs_stand_ins:
            return len(batches)
        if not self._spare and any(held):
            self._spare = [copied(batch) for batch in batches[:1]]
            if not all(held):
                donor = held.index(max(held))
                lent = _collectives.broadcast_object(
                    self._spare, donor, f"{self._operation}.stand_in"
                )
                self._spare = self._spare or lent
        return int(max(held))

    def _check_groups(self, held: list[int]) -> None:
        groups = self.cooperation.groups
        if not groups or min(held) == max(held):
            return
        uneven = [g.ranks for g in groups if len({held[rank] for rank in g.ranks}) > 1]
        with together(self._operation):
            if uneven:
                problem = (
                    f"ranks {list(uneven[0])} share a parallel layer, but only some have run out "
                    "of batches. Pass the same batches on all of them."
                )
                raise ValueError(explain(self._operation, problem))

    def _forward(self, slot: int, batches: list[Any]) -> Any:
        absent = slot >= len(batches)
        with self.cooperation.playing(absent):
            if not absent:
                return self._replicas.forward(slot, batches[slot])
            gpu = next((p.device for p in self._replicas.model.parameters() if not p.is_cpu), None)
            batch = copied(self._spare[0], gpu)
            return self._replicas.stand_in(slot, batch, self.cooperation.own_buffers)

    def _tally(self, results: list[Any], batches: int) -> tuple[list[Turn], "_Tally"]:
        turns, failure = [], None
        try:
            for slot, result in enumerate(results):
                loss, count = checked_result(self._operation, result)
                turns.append(Turn(slot, loss, count if slot < batches else 0.0))
        except (TypeError, ValueError) as problem:
            failure = problem
        own = np.array(_Tally(batches, sum(turn.examples for turn in turns), bool(failure)), float)
        tally = _Tally(
            *_collectives.allreduce_(own, name=f"{self._operation}.round", op=ops.Sum).tolist()
        )
        if tally.failures:
            with together(self._operation):
                if failure:
                    raise failure
        for slot, loss, count in turns:
            if count:
                self._loss_sums[slot] += loss.detach().double() * count
                self.own_count += count
        return turns, tally


class _Tally(NamedTuple):
    batches: float
    examples: float
    failures: float
