"""Which parameters a step takes in packs and runs, and whether that still holds a step later."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Final

import torch
from torch import Tensor
from torch.optim import Optimizer

from hvd._process_set import ProcessSet, engine_of
from hvd.torch._sharding.packs import Pack
from hvd.torch._sharding.runs import PLAIN, Run, alike
from hvd.torch._sharding.slices import own_slice, own_span

Cut = Sequence[tuple[Tensor, ProcessSet]]  # the parameters whose state is cut, and among whom

# For a larger parameter, the copies of a pack and a run cost more than the calls that they save.
_SMALL_BYTES: Final = 32 << 10


class Layout:
    """It keeps views of small parameters only, so a model that is moved gives up its memory.

    The packs follow from sizes and dtypes, and so are the same on all ranks. The runs follow from
    the present state and not from earlier layouts, so a resumed job computes the same bits.
    """

    def __init__(self, optimizer: Optimizer, cut: Cut, in_runs: bool) -> None:
        """Also cuts any state that is whole."""
        _cut_state(optimizer, cut)
        self._facts = _facts(optimizer, cut)
        owners = {param: among for param, among in cut if param.grad is not None}
        self.large: dict[ProcessSet, list[Tensor]] = defaultdict(list)
        small: dict[tuple[ProcessSet, object], list[Tensor]] = defaultdict(list)
        for param, among in owners.items():
            if param.nbytes > _SMALL_BYTES:
                self.large[among].append(param)
            else:
                kind = param.dtype, param.device, param.numel() % len(among.ranks or ())
                small[among, kind].append(param)
        self.packs: dict[ProcessSet, list[Pack]] = defaultdict(list)
        slices: dict[Tensor, Tensor] = {}
        for (among, _), params in small.items():
            self.packs[among].append(pack := Pack(params, among))
            slices.update(zip(params, pack.slices, strict=True))
        spans = {param: own_span(param, among) for param, among in owners.items()}
        self.runs = [
            Run(params, [slices[param] for param in params], [spans[param] for param in params])
            for params in (_runs(optimizer, slices) if in_runs else ())
        ]
        self.ids_in_runs = {id(param) for run in self.runs for param in run.params}
        # The others that have a gradient, each with its span, and with its slice if a pack has it.
        self.singles = [
            (param, span, slices.get(param))
            for param, span in spans.items()
            if id(param) not in self.ids_in_runs
        ]

    def fits(self, optimizer: Optimizer, cut: Cut) -> bool:
        return self._facts == _facts(optimizer, cut)


def _facts(optimizer: Optimizer, cut: Cut) -> object:
    """All that a layout follows from. Every step asks, so for a parameter this calls only torch.

    An id or an address that matters cannot be used again, as the layout keeps what it belongs to.
    """
    engines = {among: engine_of(among, "shard_state") for among in {among for _, among in cut}}
    return (
        torch.is_inference_mode_enabled(),
        {among: (engine.size, engine.rank) for among, engine in engines.items()},
        [list(map(id, group["params"])) for group in optimizer.param_groups],
        [
            (id(p), among, p.dtype, p.shape, p.stride(), p.data_ptr(), grad.dtype)
            for p, among in cut
            if (grad := p.grad) is not None
        ],
        _state_facts(optimizer, cut),
    )


def _state_facts(optimizer: Optimizer, cut: Cut) -> list[object]:
    facts: list[object] = []
    counts: dict[object, int] = {}  # counters change, but not which of them are equal
    for param, _ in cut:
        facts.append(id(param))
        for key, value in optimizer.state.get(param, {}).items():
            if not isinstance(value, Tensor):
                is_plain = isinstance(value, PLAIN)
                facts += key, counts.setdefault((key, value), len(counts)) if is_plain else None
            elif (shape := value.shape) or not value.is_cpu:
                facts += key, value.dtype, shape, value.is_cpu
            else:
                facts += key, value.dtype, counts.setdefault((key, value.item()), len(counts))
    return facts


def _cut_state(optimizer: Optimizer, cut: Cut) -> None:
    for param, among in cut:
        entry = optimizer.state.get(param, {})
        for key, value in entry.items():
            if isinstance(value, Tensor) and value.shape == param.shape:
                entry[key] = own_slice(value.to_dense(), among).clone()


def _runs(optimizer: Optimizer, slices: dict[Tensor, Tensor]) -> list[list[Tensor]]:
    # On a GPU, torch's kernels already take many tensors at once.
    groups = [[p for p in g["params"] if p in slices and p.is_cpu] for g in optimizer.param_groups]
    # Memory that is listed twice is stepped twice, and a copy would lose one of the steps.
    uses = Counter([param.data_ptr() for params in groups for param in params])
    return [
        run
        for params in groups
        for run in alike({p: slices[p] for p in params if uses[p.data_ptr()] == 1}, optimizer.state)
    ]
