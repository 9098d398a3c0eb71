"""Tables in a folder: a safetensors file for each rank, and a manifest that names them.

A save writes files under new names and then replaces the manifest, so the folder always holds a
whole save. A load reads the files in blocks and keeps its own rows, whoever wrote them.
"""

import json
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from hvd import _collectives, _storage
from hvd._common import explain
from hvd.parallel._base import copy_common, locate, may_meet, together
from hvd.parallel._tables.shard import Gradients, TableShard, table_placement
from hvd.torch._sharding import Group, Siblings

_FORMAT, _VERSION = "hvd.parallel.tables", 1
_MANIFEST = "tables.json"
_OUR_FILE = re.compile(r"tables-[0-9a-f]{16}-(\d+\.safetensors|manifest)")
_BLOCK = 1 << 20  # elements read at once: more costs memory, and fewer costs calls
_SAVE, _LOAD = "ShardedEmbeddingTables.save", "ShardedEmbeddingTables.load"


def save(shards: Sequence[TableShard], group: Group, path: str | os.PathLike[str]) -> None:
    among = group.process_set
    token = _collectives.broadcast_object(secrets.token_hex(8), group.ranks[0], _SAVE, among)
    with ExitStack() as undo:
        with together(_SAVE, among):
            folder = Path(path)
            folder.mkdir(parents=True, exist_ok=True)
            own = _shard_file(folder, token, group.index)
            undo.callback(own.unlink, missing_ok=True)
            _write(own, dict(_tensors(shards)))
        undo.pop_all()
    with together(_SAVE, among):
        if group.index == 0:
            _commit(folder, token, shards, group.size)


def load(shards: Sequence[TableShard], group: Group, path: str | os.PathLike[str]) -> None:
    with ExitStack() as open_files:
        with together(_LOAD, group.process_set) as terms:
            manifest, files = _open(Path(path), open_files)
            terms["the save"] = manifest["token"]
            sources = [_SavedTable(shard, manifest["tables"], files) for shard in shards]
        for source in sources:
            source.install()


def _shard_file(folder: Path, token: str, index: int) -> Path:
    return folder / f"tables-{token}-{index}.safetensors"


def _tensors(shards: Sequence[TableShard]) -> Iterator[tuple[str, torch.Tensor]]:
    for number, shard in enumerate(shards):
        (held,) = shard.placement.ranges
        rows, values = shard.gradients()
        pending = {"gradient_ids": rows * held.step + held.start, "gradients": values}
        for name, tensor in (shard.state() | pending).items():
            yield f"{number}.{name}", tensor


def _write(file: Path, tensors: dict[str, torch.Tensor]) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    try:
        save_file(tensors, file)
    except SafetensorError as error:
        problem = f"cannot write {file}: {error}. The folder's last save is still whole."
        raise OSError(explain(_SAVE, problem)) from None
    _storage.finish_tensor_file(file)


def _commit(folder: Path, token: str, shards: Sequence[TableShard], count: int) -> None:
    files = [_shard_file(folder, token, index) for index in range(count)]
    for file in files:
        if not file.exists():
            problem = f"{file} is not visible here. Save to one folder that all ranks share."
            raise FileNotFoundError(explain(_SAVE, problem))
    tables = [
        {"name": s.table.name, "sharding": s.table.sharding, **_description(s)} for s in shards
    ]
    manifest = {"format": _FORMAT, "version": _VERSION, "token": token, "shards": count}
    draft = folder / f"tables-{token}-manifest"
    draft.write_text(json.dumps(manifest | {"tables": tables}, indent=2) + "\n")
    _storage.flush(draft)
    draft.replace(folder / _MANIFEST)
    _storage.flush(folder)
    for file in set(folder.iterdir()) - set(files):
        if _OUR_FILE.fullmatch(file.name):
            file.unlink()


def _description(shard: TableShard) -> dict[str, object]:
    """What a saved table must have in common with the one that it is loaded into."""
    return {"shape": list(shard.placement.shape), "state": list(shard.state())}


def _open(folder: Path, open_files: ExitStack) -> tuple[dict[str, Any], list[Any]]:
    from safetensors import SafetensorError, safe_open

    file = folder / _MANIFEST
    try:
        manifest = json.loads(file.read_text())
        if (manifest["format"], manifest["version"]) != (_FORMAT, _VERSION):
            raise ValueError(
                f"it is version {manifest['version']} of {manifest['format']}, and this hvd reads "
                f"version {_VERSION} of {_FORMAT}"
            )
        manifest["tables"] = {
            t["name"]: t | {"number": n} for n, t in enumerate(manifest["tables"])
        }
        if manifest["shards"] < 1 or not _OUR_FILE.fullmatch(
            f"tables-{manifest['token']}-manifest"
        ):
            raise ValueError("it names no shards")
        files = []
        for index in range(manifest["shards"]):
            file = _shard_file(folder, manifest["token"], index)
            files.append(open_files.enter_context(safe_open(file, "pt")))
    except FileNotFoundError:
        problem = f"{file} is missing. Pass a folder that save wrote, with all its files."
        raise FileNotFoundError(explain(_LOAD, problem)) from None
    except (KeyError, TypeError, ValueError, SafetensorError) as error:
        problem = f"cannot read {file}: {error}. Use another save, or a newer hvd."
        raise ValueError(explain(_LOAD, problem)) from None
    return manifest, files


class _SavedTable:
    """One table's part of the files, checked against the shard that it will fill."""

    def __init__(self, shard: TableShard, tables: dict[str, Any], files: Sequence[Any]) -> None:
        name, (rows, width) = shard.table.name, shard.placement.shape
        saved = tables.get(name)
        if saved is None:
            raise _misfit(f"the save has the tables {list(tables)}, and not {name!r}")
        for key, value in _description(shard).items():
            if saved.get(key) != value:
                raise _misfit(f"the {key} of {name!r} is {value}, and {saved.get(key)} in the save")
        if saved.get("sharding") not in ("div", "mod"):
            raise _misfit(f"{name!r} was saved with the sharding {saved.get('sharding')!r}")
        writers = Group(tuple(range(len(files))), 0, Siblings.NONE)
        shares = table_placement(rows, width, saved["sharding"], writers).shares
        self._shard, self._prefix = shard, f"{saved['number']}."
        self._sources = [
            (file, held)
            for file, (held,) in zip(files, shares, strict=True)
            if may_meet(held, shard.placement.ranges[0])
        ]
        for file, held in self._sources:
            pending = (self._shape(file, "gradient_ids") or [0])[0]
            shapes = {key: [len(held), width] for key in shard.state()}
            shapes |= {"gradient_ids": [pending], "gradients": [pending, width]}
            for key, shape in shapes.items():
                if self._shape(file, key) != shape:
                    raise _misfit(f"a file lacks {key} of shape {shape} for {name!r}")
        self._gradients = [self._own_gradients(file) for file, _ in self._sources]

    def install(self) -> None:
        shard, (wanted,) = self._shard, self._shard.placement.ranges
        step = max(1, _BLOCK // shard.placement.shape[1])
        for key, target in shard.state().items():
            for file, held in self._sources:
                matrix = file.get_slice(self._prefix + key)
                for start in range(0, len(held), step):
                    block = held[start : start + step]
                    if may_meet(block, wanted):
                        copy_common(target, wanted, matrix[start : start + len(block)], block)
        shard.zero_grad()
        for rows, values in self._gradients:
            shard.accumulate(rows, values)

    def _shape(self, file: Any, key: str) -> list[int] | None:
        full_key, keys = self._prefix + key, file.keys()
        return file.get_slice(full_key).get_shape() if full_key in keys else None

    def _own_gradients(self, file: Any) -> Gradients:
        ids = file.get_tensor(self._prefix + "gradient_ids").long()
        inside, rows = locate(ids, self._shard.placement.ranges[0])
        return rows, file.get_tensor(self._prefix + "gradients")[inside]


def _misfit(problem: str) -> ValueError:
    return ValueError(explain(_LOAD, f"{problem}. Load what the same tables saved."))
