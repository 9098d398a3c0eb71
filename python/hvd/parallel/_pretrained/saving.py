"""`save_pretrained`: one rank runs the model's own, on tensors that it fetches as it writes them.

So the folder has whatever transformers or PEFT would put there, and the writer holds its shards and
one block of rows. Cost: for each such block, a small broadcast and an allgather.
"""

import inspect
import os
import re
import shutil
import sys
import tempfile
from bisect import bisect_left
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Final
from unittest import mock

import torch
from torch import Tensor

from hvd import _collectives, _runtime
from hvd._collectives import all_or_none
from hvd._common import explain
from hvd._process_set import global_process_set
from hvd.parallel._base import primitives
from hvd.parallel._full_state import check_new_shards, groups_of
from hvd.parallel._pretrained import files
from hvd.parallel._pretrained.deferred import Deferred, Index
from hvd.torch._sharding import Group, Placement, Siblings, placement_of, unmarked

_OPERATION: Final = "save_pretrained"
_CHANNEL: Final = "hvd.parallel.save_pretrained"
_WRITERS: Final = "transformers.modeling_utils", "peft.peft_model"  # which name `safe_save_file`
# A file of weights, or the index of several. The groups make up the save's name, with its variant.
_WEIGHTS: Final = re.compile(
    r"(.*?)(?:(?:-\d{5}-of-\d{5})?\.safetensors|\.safetensors\.index(\..+)?\.json)"
)


@torch.no_grad()
def save_pretrained(model: Any, folder: str | os.PathLike[str], **options: Any) -> None:
    """Write a folder that plain transformers loads, or for a PEFT model plain PEFT.

    All ranks call this, and rank 0 writes; for a model on a `process_set`, its members call it and
    the first of them writes. The writer fetches 1 MiB of a split tensor at a time. The `options`,
    such as `max_shard_size`, go to the model's own `save_pretrained`. If that fails, all ranks
    raise, and the folder is as before.

    A split model's `save_pretrained` method calls this function, unless it is given a full
    `state_dict`, which one rank can save alone.
    """
    model = getattr(model, "_orig_mod", model)  # within torch.compile's wrapper
    state = model.state_dict(keep_vars=True) if isinstance(model, torch.nn.Module) else {}
    groups = groups_of(state.values())
    is_own_set = bool(groups) and groups[0].siblings is not Siblings.RUNS
    among = groups[0].process_set if is_own_set else global_process_set
    # A report of a stall shows this name, to a program that saves on rank 0 alone.
    _collectives.allgather_object(None, f"{_CHANNEL}, which all ranks must call", among)
    with all_or_none(_OPERATION, among):
        _check(model, folder, groups, options)
    check_new_shards(model)
    writer = groups[0].ranks[0] if is_own_set else 0
    serving = groups[0] if groups and writer in groups[0].ranks else None
    with all_or_none(_OPERATION, among):
        if _runtime.rank() == writer:
            try:
                _write(model, Path(folder), _whole_state(model, state), options)
            finally:
                if serving:
                    _ask(serving, None)
        while serving and serving.index and (request := _ask(serving, None)):
            _joined_rows(state[request[0]], request[1])


def _check(model: Any, folder: object, groups: list[Group], options: dict[str, Any]) -> None:
    if not hasattr(model, "save_pretrained"):
        problem = f"model is a {type(model).__qualname__}. Pass a transformers or a PEFT model."
    elif not isinstance(folder, str | os.PathLike):
        problem = f"folder is {folder!r}. Pass a path."
    elif len(groups) > 1:
        problem = "the model is split over several groups. Save its full_state_dict instead."
    elif "state_dict" in options or not options.get("safe_serialization", True):
        problem = "this writes the model's own state, as safetensors. Leave out other options."
    else:
        return
    raise ValueError(explain(_OPERATION, problem))


def _whole_state(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """A tied shard is named once, as transformers would read it to compare its names."""
    copies, whole, seen = getattr(model, "all_tied_weights_keys", {}), {}, set()
    for key in sorted(state, key=lambda key: key in copies):
        value = state[key]
        if not isinstance(value, Tensor):
            whole[key] = value
        elif (placement := placement_of(value)) is None:
            whole[key] = value.detach()
        elif key not in copies or value not in seen:
            fetch = partial(_fetch, key, value, placement.group)
            whole[key] = Deferred(fetch, placement.shape, value.dtype, "meta")
            seen.add(value)
    return {key: whole[key] for key in state if key in whole}


def _fetch(key: str, shard: Tensor, group: Group, index: Index) -> Tensor:
    _ask(group, (key, rows := index[0] if index else slice(None)))
    return _joined_rows(shard, rows)


def _ask(group: Group, request: tuple[str, slice] | None) -> tuple[str, slice] | None:
    """The writer's request, on every member. None is the last."""
    return _collectives.broadcast_object(request, group.ranks[0], _CHANNEL, group.process_set)


def _joined_rows(shard: Tensor, wanted: slice) -> Tensor:
    """Those rows of the full tensor."""
    placement, own = placement_of(shard), unmarked(shard)
    assert placement is not None
    start, stop, _ = wanted.indices(placement.shape[0])
    shape, shares = (stop - start, *placement.shape[1:]), placement.shares

    def among(part: range) -> slice:
        return slice(bisect_left(part, start), bisect_left(part, stop))

    if placement.dim:
        own = own[start:stop]
    else:
        pieces = placement.pieces(own)
        own = torch.cat([rows[among(p)] for rows, p in zip(pieces, placement.ranges, strict=True)])
        shares = tuple(tuple(_shifted(p[among(p)], start) for p in share) for share in shares)
    return primitives.joined(own.cpu(), Placement(shape, placement.dim, shares, placement.group))


def _shifted(part: range, origin: int) -> range:
    return range(part.start - origin, part.stop - origin, part.step) if part else range(0)


def _write(model: Any, folder: Path, state: dict[str, Any], options: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch, ExitStack() as undo:
        (staged := Path(scratch, folder.resolve().name)).mkdir()  # a push is named after it
        if (card := folder / "README.md").exists():  # which PEFT adds to
            shutil.copy(card, staged)
        for name in set(_WRITERS) & sys.modules.keys():
            undo.enter_context(mock.patch(f"{name}.safe_save_file", files.save_file))
        save: Callable[..., None] = inspect.unwrap(type(model).save_pretrained)
        save(model, os.fspath(staged), state_dict=state, **options)
        _move_in(staged, folder)


def _move_in(staged: Path, folder: Path) -> None:
    """Then remove an earlier save's other files of weights, which a load might prefer."""
    new = [path.relative_to(staged) for path in staged.rglob("*") if path.is_file()]
    new.sort(key=lambda path: path.suffix != ".safetensors")
    with ExitStack() as undo:
        if any(".safetensors.index" in path.name for path in new):
            # Several files cannot be replaced at once. The old index goes first and the new one
            # comes last, so a job that is killed between them leaves no mixture that would load.
            for number, path in enumerate(reversed(new)):
                if _save_of(str(path)) and (folder / path).exists():
                    aside = (folder / path).replace(staged.with_name(f"old-{number}-{path.name}"))
                    undo.callback(aside.replace, folder / path)
        for path in new:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (staged / path).replace(folder / path)
        undo.pop_all()
    saves = {_save_of(str(path)) for path in new} - {None}
    for old in folder.iterdir():
        if _save_of(old.name) in saves and Path(old.name) not in new:
            old.unlink()


def _save_of(file: str) -> str | None:
    match = _WEIGHTS.fullmatch(file)
    return "".join(match.groups("")) if match else None
