"""`save_pretrained`: one rank runs the model's own, on tensors that it fetches as it writes them.

So the folder has whatever transformers or PEFT would put there, and the writer holds its shards and
one block of rows. Cost: for each such block, a small broadcast and an allgather.
"""

import inspect
import json
import os
import re
import secrets
import shutil
import sys
import tempfile
from bisect import bisect_left
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import datetime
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
from hvd._storage import flush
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
    r"(.*?)(?:(?:-\d{5}-of-\d{5}(?:-[0-9a-f]{8})?)?\.safetensors"
    r"|\.safetensors\.index(\..+)?\.json)"
)
_CONFIGS: Final = "config.json", "adapter_config.json"
_NOTE: Final = """\
hvd.parallel.save_pretrained stopped while it was replacing the weights and their configuration.
Any weights are whole. Save again, or restore the files below: the old ones if the single file of
weights, or else the index, is older than {}, and otherwise the new ones.
"""


@torch.no_grad()
def save_pretrained(model: Any, folder: str | os.PathLike[str], **options: Any) -> None:
    """Write a folder that plain transformers loads, or for a PEFT model plain PEFT.

    All ranks call this, and rank 0 writes; for a model on a `process_set`, its members call it and
    the first of them writes. The writer fetches 1 MiB of a split tensor at a time. The `options`,
    such as `max_shard_size`, go to the model's own `save_pretrained`.

    If the save fails, all ranks raise. After a failure or a kill, the folder loads with all of the
    earlier save or all of the new one. Only a save that changes the configuration has a moment at
    which it loads neither: `config.json` or `adapter_config.json` then says how to mend it.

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
    """One step switches a load from the old weights to the new, so nothing needs undoing.

    transformers reads a single file of weights if there is one, and else what the index names.
    """
    index = next(staged.glob("*.safetensors.index*.json"), None)
    configs = [path for path in staged.rglob("*") if path.name in _CONFIGS]
    for config in configs:
        _bar_loads(config, folder / config.relative_to(staged))
    aliases = _switch_shards(index, folder) if index else {}
    rest = [path for path in staged.rglob("*") if path.is_file() and path != index]
    for path in sorted(rest, key=lambda path: (path.suffix != ".safetensors", path in configs)):
        (target := folder / path.relative_to(staged)).parent.mkdir(parents=True, exist_ok=True)
        _replace(path, target)
    if index:
        _remove_other_weights(folder, {index.name, *aliases.values()})
        _restore_names(index, folder, aliases)
    else:
        _remove_other_weights(folder, {path.name for path in rest if path.parent == staged})


def _bar_loads(config: Path, target: Path) -> None:
    """If the settings change, which cannot be in one step with the weights, put a note in `target`.

    No load can parse that, whereas transformers may take defaults for a file that is missing.
    """
    pairs = [(target.with_name(new.name), new) for new in config.parent.glob("*config.json")]
    if all(old.exists() and old.read_bytes() == new.read_bytes() for old, new in pairs):
        return
    begun = min(path.stat().st_mtime for path in config.parent.iterdir()) - 0.001  # for rounding
    text = _NOTE.format(datetime.fromtimestamp(begun).astimezone().isoformat()).encode()
    for pair in pairs:
        for age, file in zip(("old", "new"), pair, strict=True):
            if file.exists():
                text += f"\n--- {age} {file.name}\n".encode() + file.read_bytes()
    (note := config.with_suffix(".note")).write_bytes(text)
    target.parent.mkdir(parents=True, exist_ok=True)
    _replace(note, target)


def _switch_shards(index: Path, folder: Path) -> dict[str, str]:
    """Move them in under names that an earlier index does not use. Returns each one's name."""
    content = json.loads(index.read_bytes())
    mark = f"-{secrets.token_hex(4)}" if (folder / index.name).exists() else ""
    shards = content["weight_map"]
    aliases = {name: f"{Path(name).stem}{mark}.safetensors" for name in shards.values()}
    content["weight_map"] = {key: aliases[name] for key, name in shards.items()}
    (draft := index.with_suffix(".draft")).write_text(json.dumps(content, indent=2) + "\n")
    try:
        for name, alias in aliases.items():
            _replace(index.with_name(name), folder / alias)
        _replace(draft, folder / index.name)
    finally:
        if draft.exists():  # so nothing names the new shards
            for alias in aliases.values():
                (folder / alias).unlink(missing_ok=True)
    (folder / f"{_save_of(index.name)}.safetensors").unlink(missing_ok=True)
    return aliases


def _restore_names(index: Path, folder: Path, aliases: dict[str, str]) -> None:
    """Give the shards their usual names. A file system without hard links keeps the aliases."""
    names = set(aliases.values())
    with suppress(OSError):
        for name in aliases.keys() - names:
            (folder / name).hardlink_to(folder / aliases[name])
        names = set(aliases)
    if names == set(aliases):
        flush(folder)
        _replace(index, folder / index.name)
    _remove_other_weights(folder, {index.name, *names})


def _replace(source: Path, target: Path) -> None:
    """With flushes, so that a power cut cannot reorder the steps."""
    flush(source)
    source.replace(target)
    flush(target.parent)


def _remove_other_weights(folder: Path, kept: set[str]) -> None:
    """Those of the same save as a kept file. Other variants stay."""
    saves = {_save_of(name) for name in kept} - {None}
    for old in list(folder.iterdir()):
        if _save_of(old.name) in saves and old.name not in kept:
            old.unlink()


def _save_of(file: str) -> str | None:
    match = _WEIGHTS.fullmatch(file)
    return "".join(match.groups("")) if match else None
