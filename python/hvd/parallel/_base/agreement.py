"""The members of a group compute one output, or all raise.

Each layer notes a sample of the input that the members must share. The group's next forward
collective carries one more number, a fingerprint of the notes and of the random state, so that
costs no message. Only if the fingerprints differ do the members exchange the notes themselves.
"""

import hashlib
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Final, Literal, NamedTuple

import torch
from torch import Tensor

from hvd import _collectives
from hvd._common import explain
from hvd.parallel._base import randomness
from hvd.parallel._base.checks import collective
from hvd.torch._sharding import Group, unmarked

# Elements of each input. Fewer would more often miss the places where sparse batches differ.
_SAMPLE: Final = 64
# As a part of a sample's spread. Less could refuse members whose kernels merely round differently.
_TOLERANCE: Final = 0.05
# Added to a 32-bit fingerprint, so that a sum of them also counts the members.
_PRESENT: Final = 1 << 46

# Where a shard's values came from: a state dict that is known to hold this rank's, one that does
# not say whose it holds, or `to_empty`.
Origin = Literal["own", "unknown", "empty"]


class _Input(NamedTuple):
    shape: tuple[int, ...]
    sample: tuple[Any, ...]  # of integers, a checksum of them all


class _Weight(NamedTuple):
    origin: Origin
    is_unfilled: bool
    checksum: int | None  # None if there is nothing odd about another member having the same


class _Notes:
    """By the layer's label, what this rank has seen since the group's last forward collective."""

    def __init__(self) -> None:
        self.inputs: dict[tuple[str, int | None], _Input] = {}  # and by a parameter's number
        self.weights: dict[str, _Weight] = {}
        self.on_agreement: dict[str, Callable[[], None]] = {}
        self.copies: dict[object, tuple[Tensor, Tensor]] = {}


_notes: defaultdict[tuple[int, ...], _Notes] = defaultdict(_Notes)  # by the group's ranks


def copies(group: Group) -> dict[object, tuple[Tensor, Tensor]]:
    """Where to keep an input and its copy, for no longer than until the next `exchange`."""
    return _notes[group.ranks].copies


def note_input(group: Group, label: str, shared: Tensor) -> None:
    _notes[group.ranks].inputs[label, None] = _sampled(shared)


def note_parameter(group: Group, label: str, number: int, whole: Tensor) -> None:
    """One whose gradient the members will sum, which is wrong if each means it as its own."""
    _notes[group.ranks].inputs[label, number] = _sampled(whole)


def _sampled(shared: Tensor) -> _Input:
    values = randomness.as_plain(shared).detach()
    if values.layout is not torch.strided:
        values = values.to_sparse().coalesce().values()
    if not (values.is_floating_point() or values.is_complex()):  # which no kernel rounds
        return _Input(tuple(shared.shape), (zlib.crc32(values.long().cpu().numpy().tobytes()),))
    step = values.numel() // _SAMPLE + 1
    while step > 1 and math.gcd(step, values.shape[-1]) > 1:  # or some columns are never seen
        step += 1
    return _Input(tuple(shared.shape), tuple(values.reshape(-1)[::step].tolist()))


def note_weight(
    group: Group, label: str, shard: Tensor, origin: Origin, on_agreement: Callable[[], None]
) -> None:
    """Have the members compare a shard that is new, at the cost of a pass over it."""
    values, checksum = unmarked(shard), None
    if origin != "own" and values.numel() and (values != values.flatten()[0]).any():
        checksum = zlib.crc32(values.cpu().flatten().view(torch.uint8).numpy().data)
    is_unfilled = origin == "empty" and bool(values.isnan().any())
    _notes[group.ranks].weights[label] = _Weight(origin, is_unfilled, checksum)
    _notes[group.ranks].on_agreement[label] = on_agreement


def exchange(
    grouped: Callable[..., Sequence[Tensor]],
    group: Group,
    tensor: Tensor,
    *,
    training: bool,
    **options: Any,
) -> Tensor:
    """A `grouped` sum or gather of `tensor` alone, which raises unless the members' notes agree.

    In `training`, they also leave it having borrowed the first member's random state.
    """
    notes = _notes.pop(group.ranks, None) or _Notes()
    generators = randomness.generators_for(tensor.device) if training else []
    fingerprint = _fingerprint(group, notes, generators)
    own = torch.full((1,), _PRESENT + fingerprint, dtype=torch.int64, device=tensor.device)
    result, everyones = collective(grouped, group, [tensor, own], **options)
    members, total = divmod(sum(everyones.tolist()), _PRESENT)
    if members < group.size:  # a rank in `join` adds zeros
        problem = (
            f"one of ranks {list(group.ranks)} is in hvd.join(), so its shards are missing. Give "
            "all of a group the same batches."
        )
        raise ValueError(explain("hvd.parallel", problem))
    if total != fingerprint * group.size:
        _reconcile(group, notes, generators)
    return result


def meet(group: Group, device: torch.device, *, training: bool) -> None:
    """`exchange` nothing."""
    exchange(
        _collectives.grouped_allgather, group, torch.empty(0, device=device), training=training
    )


def _fingerprint(group: Group, notes: _Notes, generators: list[torch.Generator]) -> int:
    # A member with a new shard differs on purpose, even if the others have new ones too.
    value = hash((group.index + 1 if notes.weights else 0, *notes.inputs.values()))
    numbers = value, *(randomness.digest(generator, 0) for generator in generators)
    # Python's hash is nearly linear, so one member's could be the mean of the others'.
    return int.from_bytes(hashlib.blake2s(repr(numbers).encode(), digest_size=4).digest(), "big")


def _reconcile(group: Group, notes: _Notes, generators: list[torch.Generator]) -> None:
    own = notes.inputs, notes.weights, [generator.get_state().numpy() for generator in generators]
    everyones = _collectives.allgather_object(own, "hvd.parallel.notes", group.process_set)
    inputs, weights, states = zip(*everyones, strict=True)
    for label in dict.fromkeys(label for theirs in weights for label in theirs):
        _check_weights(group, label, [theirs.get(label) for theirs in weights])
    for done in notes.on_agreement.values():
        done()
    for rank, theirs in zip(group.ranks, inputs, strict=True):
        for key, first in inputs[0].items():
            if key in theirs and _differ(first, theirs[key]):
                raise _disagreement(group, rank, first.shape, *key)
    randomness.borrow(group, generators, list(map(torch.from_numpy, states[0])))


def _disagreement(
    group: Group, rank: int, shape: tuple[int, ...], label: str, parameter: int | None
) -> ValueError:
    if parameter is None:
        problem = (
            f"ranks {group.ranks[0]} and {rank} share this layer, but their inputs to it differ. "
            f"Give one batch to all of ranks {list(group.ranks)}, as by a sampler of hvd.size() // "
            f"{group.size} replicas with rank=hvd.rank() // {group.size}. If they have that, call "
            "broadcast_parameters, and give them one seed."
        )
    else:
        problem = (
            f"a whole parameter of shape {shape} acts on the split input, but differs between "
            f"ranks {group.ranks[0]} and {rank}. Call broadcast_parameters. If each rank is to "
            "have its own values, keep those of all in one parameter, and use a slice of it."
        )
    return ValueError(explain(label, problem))


def _check_weights(group: Group, label: str, weights: list[_Weight | None]) -> None:
    new = {rank: weight for rank, weight in zip(group.ranks, weights, strict=True) if weight}
    loaded = [rank for rank, weight in new.items() if weight.origin != "empty"]
    unfilled = [rank for rank, weight in new.items() if weight.is_unfilled]
    checksums = [weight.checksum for weight in new.values() if weight.checksum is not None]
    mend = "Save with full_state_dict, and call load_full_state_dict on every rank."
    if 0 < len(loaded) < group.size:
        problem = (
            f"of ranks {list(group.ranks)}, only {loaded} loaded their shards, and no broadcast "
            f"can supply the others. {mend}"
        )
    elif unfilled:
        problem = (
            f"nothing has filled the shards of ranks {unfilled} since to_empty. Call "
            "load_full_state_dict, or this layer's reset_parameters."
        )
    elif len(set(checksums)) < len(checksums):
        problem = f"ranks {list(group.ranks)} were given copies of one rank's shard. {mend}"
    else:
        return
    raise ValueError(explain(label, problem))


def _differ(first: _Input, second: _Input) -> bool:
    are_comparable = first.shape == second.shape and len(first.sample) == len(second.sample) > 0
    if not are_comparable or isinstance(first.sample[0], int):
        return first != second
    a, b = (torch.tensor(each.sample, dtype=torch.complex128) for each in (first, second))
    spread = (a - a.mean()).abs().mean() + a.abs().mean() / 8  # a constant is rounded too
    return bool((a - b).abs().mean() > _TOLERANCE * spread)
