"""No sampler may go on with a survivor's old share, or some data would go unread.

torch's own DistributedSampler moves to the new rank. Any other may have derived anything from the
old one, so unless the program has replaced it by the end of its reset callbacks, the job restarts.
"""

import gc
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any
from weakref import WeakValueDictionary

from torch.utils.data import BatchSampler, DistributedSampler, Sampler

from hvd import _runtime
from hvd._runtime import recovery
from hvd.elastic import State
from hvd.torch import _patches

_Place = tuple[int, int] | None  # the job's size and this process's rank; None before `init`
_OTHER_NAMES = "num_replicas", "process_index"  # of attributes that show a sampler to know its rank
ALONE = 1, 0

# By id, since a sampler need not be hashable, and by the place for which it was made.
_samplers: "WeakValueDictionary[tuple[int, _Place], Any]" = WeakValueDictionary()


def _place() -> _Place:
    return (_runtime.size(), _runtime.rank()) if _runtime.is_initialized() else None


def share_of(sampler: Any) -> tuple[Any, Any]:
    """The size and the rank that it holds."""
    size = getattr(sampler, "num_replicas", getattr(sampler, "world_size", None))
    return size, getattr(sampler, "rank", None)


def _new(kind: type, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in `__new__`, since many a subclass does not call its base's `__init__`."""
    create: Any = super(Sampler, kind).__new__  # type: ignore[misc]
    sampler = create(kind) if create is object.__new__ else create(kind, *args, **kwargs)
    _samplers[id(sampler), _place()] = sampler
    return sampler


def _move() -> None:
    for (key, place), old in list(_samplers.items()):
        if type(old) is DistributedSampler and share_of(old) == place:
            size, rank = _runtime.size(), _runtime.rank()
            new: Any = type(old)(old.dataset, size, rank, old.shuffle, old.seed, old.drop_last)
            vars(old).update(vars(new), epoch=old.epoch)
            _samplers[key, (size, rank)] = _samplers.pop((key, place))


def _iterate(iterate: Callable[[Any], Iterator[int]], sampler: Any) -> Iterator[int]:
    """An iterator that outlasts a move starts on the new share, as a newcomer's does."""

    def following(indices: Iterator[int], share: object) -> Iterator[int]:
        while True:
            if share_of(sampler) != share:
                indices, share = iterate(sampler), share_of(sampler)
            if (index := next(indices, None)) is None:
                return
            yield index

    indices = iterate(sampler)
    return following(indices, share_of(sampler)) if type(sampler) is DistributedSampler else indices


def _depends_on_place(sampler: Any, within: tuple[int, ...] = ()) -> bool:
    """Whether it knows its rank, or wraps a sampler that does and may have kept its indices."""
    if type(sampler) is BatchSampler and not within:  # which keeps nothing
        return False
    return isinstance(sampler, DistributedSampler) or any(
        (isinstance(value, Integral) and ("rank" in name.split("_") or name in _OTHER_NAMES))
        or (
            isinstance(value, Sampler)
            and id(value) not in within
            and _depends_on_place(value, (*within, id(sampler)))
        )
        for name, value in vars(sampler).items()
    )


def _stale_kinds() -> list[str]:
    now = _place()
    return [
        type(sampler).__qualname__
        for (_, place), sampler in list(_samplers.items())
        if now not in (place, share_of(sampler))
        and not (share_of(sampler) == ALONE and place not in (ALONE, None))  # on purpose, then
        and _depends_on_place(sampler)
    ]


def _leftover() -> str | None:
    if kinds := _stale_kinds():
        gc.collect()  # one that the interrupted call built may be garbage
        kinds = _stale_kinds()
    if not kinds:
        return None
    return (
        f"a {kinds[0]} was built for the old ranks. To recover in place, keep it in a local "
        "variable of the training function, or replace it in a reset callback"
    )


def install() -> None:
    if recovery.may_resize():
        Sampler.__new__ = staticmethod(_new)  # type: ignore[assignment,method-assign]
        _patches.wrap(DistributedSampler, "__iter__", _iterate)
        recovery.fresh_starts.append(_move)
        State._leftovers.append(_leftover)
