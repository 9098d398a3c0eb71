"""Which gradients travel together, and which are on their way.

The ranks learn the plan from a step without one: which gradients are dense, and in what order
backward completes them. Those that no rank uses, and sparse ones, then hold up no bucket.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Final, NamedTuple

from torch import Tensor

from hvd import _runtime
from hvd._common import split_list
from hvd.torch._optimizer.gradients import Gradients
from hvd.torch._optimizer.options import Options
from hvd.torch._optimizer.reduction import DENSE, Reduction, Wait, zero_gradient

# A bucket closes once it has this much. With less, there are more requests to pay for; with more,
# a longer transfer is left when backward ends.
_BUCKET_BYTES: Final = 1 << 20
# NCCL fuses no sums, so its buckets must be long by themselves. This is torch's default for DDP.
_NCCL_BUCKET_BYTES: Final = 25 << 20


class Bucket(NamedTuple):
    indices: list[int]
    # By index, the order of dimensions in which a gradient such as a channels-last one is
    # contiguous, and so can be reduced where it lies.
    permutations: Mapping[int, list[int]]


class Buckets:
    """A rank sends each at most once between two rounds, as one request."""

    def __init__(self, gradients: Gradients, options: Options, reduction: Reduction) -> None:
        self._gradients, self._options, self._reduction = gradients, options, reduction
        self._order: dict[int, None] = {}
        self.sent: dict[int, Wait] = {}
        self.use([])

    def use(self, plan: list[Bucket]) -> None:
        self.plan, self.is_stale = plan, False
        numbers = {index: number for number, bucket in enumerate(plan) for index in bucket.indices}
        self.number_of = list(map(numbers.get, range(len(self._gradients.params))))

    def learn(self, forms: Mapping[int, int]) -> None:
        """Take note of gradients that all ranks have reduced outside the buckets."""
        for index, form in forms.items():
            self.is_stale |= (form == DENSE) == (self.number_of[index] is None)
            if form == DENSE:
                self._order.setdefault(index)
            else:
                self._order.pop(index, None)

    def has_frozen(self) -> bool:
        return any(self._gradients.is_frozen(i) for bucket in self.plan for i in bucket.indices)

    def propose(self) -> list[Bucket]:
        params, groups = self._gradients.params, self._options.groups
        order = [index for index in self._order if not self._gradients.is_frozen(index)]
        if isinstance(groups, int):
            runs = [list(run) for run in split_list(order, groups)]
        else:
            left = {id(params[index]): index for index in order}
            runs = [[left.pop(id(p)) for p in group if id(p) in left] for group in groups or ()]
            runs += _runs_by_size(left.values(), params)
        strided = {i for i in order if not params[i].is_contiguous()}
        if self._options.shard_state:
            strided.clear()  # slices are cut in row-major order
        return [
            Bucket(run, {index: _by_stride(params[index]) for index in run if index in strided})
            for run in runs
            if run
        ]

    def in_flight(self, index: int) -> bool:
        return self.number_of[index] in self.sent

    def send(self, number: int, with_zeros: bool) -> None:
        """If the bucket has dense local gradients, and nothing else."""
        if grads := self._gradients.take(self.plan[number].indices, with_zeros):
            self._start(number, grads)

    def match(self, numbers: Iterable[int]) -> dict[int, Tensor]:
        """Answer with zeros those that only other ranks have sent. Returns these, by index."""
        fillers: dict[int, Tensor] = {}
        for number in set(numbers) - self.sent.keys():
            zeros = {i: zero_gradient(self._gradients.params[i]) for i in self.plan[number].indices}
            self._start(number, list(zeros.values()))
            fillers |= zeros
        return fillers

    def land(self, whole: bool, fillers: Mapping[int, Tensor] | None = None) -> None:
        """Wait for all that were sent. Unless `whole`, only this rank's slices may be right."""
        gradients = self._gradients
        for wait in self.sent.values():
            wait()
        landed, self.sent = sorted(self.sent), {}
        indices = [index for number in landed for index in self.plan[number].indices]
        if whole and self._options.shard_state:
            parts = [(fillers or {}).get(index, gradients.reduced.get(index)) for index in indices]
            self._reduction.gather([part for part in parts if part is not None], gradients.names[0])
        gradients.show(set(indices))

    def _start(self, number: int, grads: list[Tensor]) -> None:
        indices, permutations = self.plan[number]
        if permutations:
            grads = [
                grad.detach().permute(permutations[i]) if i in permutations else grad
                for i, grad in zip(indices, grads, strict=True)
            ]
        exclusive = not grads[0].requires_grad  # or a graph may have saved them
        more = f" and {len(indices) - 1} more" if len(indices) > 1 else ""
        name = self._gradients.names[indices[0]] + more
        self.sent[number] = self._reduction.start(grads, name, self._options.shard_state, exclusive)


def _runs_by_size(indices: Iterable[int], params: Sequence[Tensor]) -> list[list[int]]:
    runs, room = list[list[int]](), 0
    for index in indices:
        if room <= 0:
            runs.append([])
            on_nccl = _runtime.uses_nccl() and params[index].is_cuda
            room = _NCCL_BUCKET_BYTES if on_nccl else _BUCKET_BYTES
        runs[-1].append(index)
        room -= params[index].nbytes
    return runs


def _by_stride(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
