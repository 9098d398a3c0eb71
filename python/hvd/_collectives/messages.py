"""Messages from one rank to another. The rest of their process set takes no part."""

import operator
import pickle
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from hvd import _core
from hvd._collectives.handles import issue
from hvd._common import explain, tree_allgather
from hvd._process_set import ProcessSet, engine_of, global_process_set

T = TypeVar("T")

_OWN_TAG = -1  # which no caller can pass


def send(
    tensor: Any, dest_rank: int, tag: int = 0, process_set: ProcessSet = global_process_set
) -> None:
    """Send `tensor` to the global rank `dest_rank`, and return once that rank has called `recv`.

    No other rank takes part, and a rank cannot send to itself. `tag` is 0 or more. Messages with
    the same sender, receiver, tag and process set keep their order; others may overtake them. hvd
    keeps about 60 bytes for each tag that has been used.

    A message that stalls or loses its peer ends the messages between those two ranks, and leaves
    the process set working.
    """
    engine, peer, tag = _checked("send", process_set, "dest_rank", dest_rank, tag)
    _send(engine, tensor, peer, tag)


def send_async(
    tensor: Any, dest_rank: int, tag: int = 0, process_set: ProcessSet = global_process_set
) -> int:
    """Start a `send` and return a handle. Leave `tensor` unchanged until `synchronize`."""
    engine, peer, tag = _checked("send", process_set, "dest_rank", dest_rank, tag)
    return issue(start_send(engine, tensor, peer, tag))


def recv(
    tensor: T, source_rank: int, tag: int = 0, process_set: ProcessSet = global_process_set
) -> T:
    """Receive from the global rank `source_rank` into `tensor`, and return it.

    If its shape, dtype or kind of device differs from the sender's, both raise `MismatchError`.
    """
    engine, peer, tag = _checked("recv", process_set, "source_rank", source_rank, tag)
    return _receive(engine, tensor, peer, tag)


def recv_async(
    tensor: Any, source_rank: int, tag: int = 0, process_set: ProcessSet = global_process_set
) -> int:
    """Start a `recv` and return a handle. Leave `tensor` alone until `synchronize`."""
    engine, peer, tag = _checked("recv", process_set, "source_rank", source_rank, tag)
    return issue(start_receive(engine, tensor, peer, tag))


def start_send(
    engine: _core.Engine, tensor: Any, peer: int, tag: int, flat: bool = False
) -> _core.Work:
    rank = engine.global_rank
    name = _name(rank, peer, tag)
    return engine.pair_with(peer).submit_one("message", tensor, None, name, root=rank, flat=flat)


def start_receive(
    engine: _core.Engine, tensor: Any, peer: int, tag: int, flat: bool = False
) -> _core.Work:
    name = _name(peer, engine.global_rank, tag)
    return engine.pair_with(peer).submit_one("message", tensor, tensor, name, root=peer, flat=flat)


def is_offered(engine: _core.Engine, peer: int, tag: int) -> bool:
    """Whether `peer` has begun a send that no receive answers yet. It may take several calls."""
    return engine.pair_with(peer).is_offered(_name(peer, engine.global_rank, tag))


def allgather_among(engine: _core.Engine, ranks: Sequence[int], value: object) -> list[Any]:
    """The `value` of each of `ranks`, which are some of the engine's and alone take part."""

    def tell(index: int, values: list[Any]) -> None:
        data = np.frombuffer(pickle.dumps(values), np.uint8)
        _send(engine, np.array([data.size]), ranks[index], _OWN_TAG)
        _send(engine, data, ranks[index], _OWN_TAG)

    def hear(index: int) -> list[Any]:
        (length,) = _receive(engine, np.array([0]), ranks[index], _OWN_TAG)
        data = _receive(engine, np.empty(length, np.uint8), ranks[index], _OWN_TAG)
        return list(pickle.loads(data.data))

    return tree_allgather(ranks.index(engine.global_rank), len(ranks), value, tell, hear)


# These two spare the progress thread, which a pair then never starts.
def _send(engine: _core.Engine, tensor: Any, peer: int, tag: int) -> None:
    rank = engine.global_rank
    engine.pair_with(peer).run_one("message", tensor, None, _name(rank, peer, tag), root=rank)


def _receive(engine: _core.Engine, tensor: T, peer: int, tag: int) -> T:
    name = _name(peer, engine.global_rank, tag)
    engine.pair_with(peer).run_one("message", tensor, tensor, name, root=peer)
    return tensor


def _name(source: int, destination: int, tag: int) -> str:
    return f"from rank {source} to rank {destination} with tag {tag}"


def _checked(
    operation: str, process_set: ProcessSet, what: str, peer: Any, tag: Any
) -> tuple[_core.Engine, int, int]:
    engine = engine_of(process_set, operation)
    try:
        peer, tag = operator.index(peer), operator.index(tag)
    except TypeError:
        problem = f"{what} is {peer!r} and tag is {tag!r}. Pass integers."
        raise TypeError(explain(operation, problem)) from None
    if peer == engine.global_rank or peer not in (process_set.ranks or ()):
        problem = f"{what} is {peer}. Pass the global rank of another member of the process set."
        raise ValueError(explain(operation, problem))
    if tag < 0:
        raise ValueError(explain(operation, f"tag is {tag}. Pass 0 or more."))
    return engine, peer, tag
