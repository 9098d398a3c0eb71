"""torch's DistributedSampler follows a survivor to its new rank, or some data would go unread."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from torch.utils.data import DistributedSampler

from hvd import _runtime
from hvd._runtime import recovery
from hvd.torch import _patches

# Those that were given the job's size and this process's rank.
_followers: "WeakSet[DistributedSampler[Any]]" = WeakSet()


def _note(construct: Callable[..., None], sampler: Any, *args: Any, **kwargs: Any) -> None:
    construct(sampler, *args, **kwargs)
    is_plain = type(sampler) is DistributedSampler  # a subclass may derive more from them
    if is_plain and _runtime.is_initialized() and (sampler.num_replicas, sampler.rank) == _place():
        _followers.add(sampler)


def _place() -> tuple[int, int]:
    return _runtime.size(), _runtime.rank()


def _move() -> None:
    for old in list(_followers):
        new: Any = DistributedSampler(old.dataset, *_place(), old.shuffle, old.seed, old.drop_last)
        vars(old).update(vars(new), epoch=old.epoch)


def install() -> None:
    if recovery.may_resize():
        _patches.wrap(DistributedSampler, "__init__", _note)
        recovery.fresh_starts.append(_move)
