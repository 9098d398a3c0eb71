"""Samplers among a state's values, which `sync` would overwrite with copies of rank 0's."""

from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from hvd._common import explain
from hvd.torch.elastic._samplers import ALONE, share_of


def check(values: dict[str, Any]) -> None:
    """Raise for a state's value that would give every rank the share of rank 0."""
    for name, value in values.items():
        inner = (
            getattr(value.batch_sampler, "sampler", value.sampler)
            if isinstance(value, DataLoader)
            else value
        )
        is_split = isinstance(inner, DistributedSampler) and share_of(inner) != ALONE
        if is_split and type(value) is not DistributedSampler:
            problem = (
                f"the state's {name!r} is a {type(value).__qualname__}, whose copies would give "
                "every rank the same share of the data. Build it in the training function."
            )
            raise ValueError(explain("sync", problem))


def keep_own(own: dict[str, Any], received: dict[str, Any]) -> dict[str, Any]:
    """Put this rank's samplers among a state's `received` values, which have rank 0's share."""
    for name, theirs in received.items():
        if type(ours := own.get(name)) is type(theirs) is DistributedSampler:
            ours.epoch, ours.seed = theirs.epoch, theirs.seed
            received[name] = ours
    return received
