"""What differs between ranks is saved by each, and returns to each.

On another number of ranks, rank 0's stands for all if the ranks differed only as replicas do: in
buffers, or in a loss that each has measured. Any other difference is a *conflict*, and is refused.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from hvd import _collectives, _runtime
from hvd._storage import Unfit
from hvd.train._checkpoint.pieces import Reader
from hvd.train._checkpoint.plain import Json

Content = dict[str, Json]  # by part: the model, the optimizer, the state and so on


def notes_on(
    operation: str, content: Content, statistics: set[str], steps_alone: bool
) -> dict[str, Json]:
    """What this rank's file must say of its `content`. Cost: a broadcast and a small allgather.

    The model's entries in `statistics` may differ, and with `steps_alone` the optimizer's state.
    """
    roots = _collectives.broadcast_object(content, 0, operation)
    own = {part: node for part, node in content.items() if node != roots[part]}
    if content["state"] is None:  # it is enough that rank 0 passes one
        own.pop("state", None)
    found = {
        "model": "model" in own and _weight(own["model"], roots["model"], statistics),
        "optimizer": "optimizer" in own and not steps_alone and "the optimizer's state",
        "state": "state" in own and _item(own["state"], roots["state"]),
    }
    reports = _collectives.allgather_object(found, operation)
    if _runtime.rank():
        return {"own": own}
    conflicts = {
        part: f"{what} differs between ranks 0 and {rank}"
        for rank, report in reversed(list(enumerate(reports)))
        for part, what in report.items()
        if what
    }
    # A release that knows of no conflicts thus misses those parts, and cannot misread them.
    common = {part: node for part, node in content.items() if part not in conflicts}
    own = {part: content[part] for part in conflicts}
    return {"content": common, "own": own, "conflicts": conflicts}


def content_for(reader: Reader, saved_by: int | None, parts: Iterable[str]) -> Content:
    """What this rank is to load. Raises if it cannot be known whose `parts` it should get."""
    root = reader.notes(0)
    if saved_by is None and reader.ranks == _runtime.size():
        saved_by = _runtime.rank()
    if saved_by is None:
        for conflict in filter(None, map(root.get("conflicts", {}).get, parts)):
            raise Unfit(
                f"{conflict} of the {reader.ranks} that saved it, and this job has "
                f"{_runtime.size()}. Load it on {reader.ranks} ranks, or pass saved_by=0, or "
                "another rank, to take that rank's."
            )
    elif not 0 <= saved_by < reader.ranks:
        raise Unfit(f"saved_by is {saved_by}. Pass a rank from 0 to {reader.ranks - 1}.")
    content: Content = root["content"] | root.get("own", {})
    return content | reader.notes(saved_by or 0).get("own", {})  # type: ignore[no-any-return]


def _weight(own: Mapping[str, Json], roots: Mapping[str, Json], statistics: set[str]) -> str | None:
    names = own.keys() ^ roots.keys() or {n for n in own.keys() - statistics if own[n] != roots[n]}
    return repr(min(names)) if names else None


def _item(own: Json, roots: Json) -> str | None:
    """Names what differs in two states, other than measurements."""
    own, roots = _without_floats(own), _without_floats(roots)
    match own, roots:
        case {"dict": list(items)}, {"dict": list(others)}:
            for item, other in zip(items, others, strict=False):
                if item != other and item and isinstance(item[0], str):
                    return f"state[{item[0]!r}]"
    return None if own == roots else "state"


def _without_floats(node: Json) -> Any:
    """With None for each single float, and for each list of them."""
    match node:
        case float() | {"float": _}:
            return None
        case (
            {"scalar": [str(dtype), *_]}
            | {"array": [str(dtype), [] | [1], _]}
            | {"tensor": {"shape": [] | [1], "dtype": str(dtype)}}
        ):
            return None if "f" in dtype else node
        case dict():
            return {tag: _without_floats(body) for tag, body in node.items()}
        case list():
            items = list(map(_without_floats, node))
            return None if all(item is None for item in items) else items
    return node
