"""Tables in a folder of shards. docs/formats.md describes the format.

A load reads the files in blocks and keeps its own rows, whoever wrote them.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from hvd import _storage
from hvd._collectives import all_or_none
from hvd._common import explain
from hvd._storage import Unfit
from hvd.parallel._base import copy_common, locate, may_meet
from hvd.parallel._tables.shard import Gradients, TableShard, table_placement
from hvd.torch._sharding import Group, Siblings

_NOTES = "hvd"
_BLOCK = 1 << 20  # elements read at once: more costs memory, and fewer costs calls
_SAVE, _LOAD = "ShardedEmbeddingTables.save", "ShardedEmbeddingTables.load"


def _from_version_1(fields: dict[str, Any]) -> _storage.Manifest | None:
    """Its shards lay beside the manifest, which had no checksums and described the tables."""
    match fields:
        case {"token": str(token), "shards": int(count), "tables": list()} if count > 0:
            if re.fullmatch("[0-9a-f]{16}", token):
                names = (f"tables-{token}-{index}.safetensors" for index in range(count))
                return _storage.Manifest(dict.fromkeys(map(Path, names)), fields)
    return None


_FORMAT = _storage.Format(
    name="hvd.parallel.tables",
    version=2,
    manifest="tables.json",
    prefix="tables",
    written_by=_SAVE,
    check=lambda file: _open(file),
    migrations={1: _from_version_1},
    old_files=re.compile(r"tables-[0-9a-f]{16}-(\d+\.safetensors|manifest)"),
)


def save(shards: Sequence[TableShard], group: Group, path: str | os.PathLike[str]) -> None:
    step = partial(_step, _SAVE, group, path)
    with step():
        folder = _storage.ShardFolder(Path(path), _FORMAT)
    _storage.save_shards(_SAVE, folder, group.process_set, step, partial(_write, shards, group))


def load(shards: Sequence[TableShard], group: Group, path: str | os.PathLike[str]) -> None:
    step = partial(_step, _LOAD, group, path)
    with step():
        folder = _storage.ShardFolder(Path(path), _FORMAT)
    with ExitStack() as open_files:
        saved = _storage.open_shards(_LOAD, folder, group.process_set, step)
        manifest = open_files.enter_context(saved)
        with step():
            files = [_File(folder.path / shard, open_files) for shard in manifest.shards]
            tables = _saved_tables(manifest, files[0].opened)
            sources = [_SavedTable(shard, tables, files) for shard in shards]
        with step():
            for source in sources:
                source.install()


@contextmanager
def _step(operation: str, group: Group, path: object) -> Iterator[None]:
    """Local work on the save at `path`, which fails on all members or on none."""
    with all_or_none(operation, group.process_set):
        try:
            yield
        except Unfit as unfit:
            kind = FileNotFoundError if isinstance(unfit, _storage.Missing) else ValueError
            raise kind(explain(operation, f"{path}: {unfit}")) from None
        except OSError as cause:
            problem = f"{path}: {cause}. Check the path, its permissions and the free space."
            raise type(cause)(explain(operation, problem)) from cause


def _tensors(shards: Sequence[TableShard]) -> Iterator[tuple[str, torch.Tensor]]:
    for number, shard in enumerate(shards):
        (held,) = shard.placement.ranges
        rows, values = shard.gradients()
        pending = {"gradient_ids": rows * held.step + held.start, "gradients": values}
        for name, tensor in (shard.state() | pending).items():
            yield f"{number}.{name}", tensor


def _write(shards: Sequence[TableShard], group: Group, file: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    # In a shard and not in the manifest, so that a checksum covers it.
    tables = [
        {"name": s.table.name, "sharding": s.table.sharding, **_description(s)} for s in shards
    ]
    notes = {_NOTES: json.dumps({"tables": tables})} if group.index == 0 else None
    try:
        save_file(dict(_tensors(shards)), file, notes)
    except SafetensorError as error:
        raise OSError(f"cannot write {file.name}: {error}. The last save is still whole") from None


def _description(shard: TableShard) -> dict[str, object]:
    """What a saved table must have in common with the one that it is loaded into."""
    return {"shape": list(shard.placement.shape), "state": list(shard.state())}


def _open(file: Path) -> Any:
    from safetensors import SafetensorError, safe_open

    try:
        return safe_open(file, "pt")
    except SafetensorError as error:
        raise Unfit(f"cannot read {file.name}: {error}. Use another save.") from None


class _File:
    """One writer's shards. It is opened at its first use, since a rank needs few of the files."""

    def __init__(self, path: Path, open_files: ExitStack) -> None:
        self._path, self._open_files = path, open_files

    @cached_property
    def opened(self) -> Any:
        return self._open_files.enter_context(_open(self._path))

    def shape(self, key: str) -> list[int] | None:
        return self.opened.get_slice(key).get_shape() if key in self._keys else None

    @cached_property
    def _keys(self) -> set[str]:
        return set(self.opened.keys())  # each call of which lists and sorts them all


def _saved_tables(manifest: _storage.Manifest, first_file: Any) -> dict[str, Any]:
    """By name, each table's description and its `number` in the files."""
    try:
        is_old = manifest.fields["version"] == 1
        notes = manifest.fields if is_old else json.loads(first_file.metadata()[_NOTES])
        return {t["name"]: t | {"number": n} for n, t in enumerate(notes["tables"])}
    except (KeyError, TypeError, ValueError) as error:
        raise Unfit(f"cannot read its list of tables: {error!r}. Use another save.") from None


class _SavedTable:
    """One table's part of the files, checked against the shard that it will fill."""

    def __init__(self, shard: TableShard, tables: dict[str, Any], files: Sequence[_File]) -> None:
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
            pending = (file.shape(self._prefix + "gradient_ids") or [0])[0]
            shapes = {key: [len(held), width] for key in shard.state()}
            shapes |= {"gradient_ids": [pending], "gradients": [pending, width]}
            for key, shape in shapes.items():
                if file.shape(self._prefix + key) != shape:
                    raise _misfit(f"a file lacks {key} of shape {shape} for {name!r}")
        self._gradients = [self._own_gradients(file.opened) for file, _ in self._sources]

    def install(self) -> None:
        shard, (wanted,) = self._shard, self._shard.placement.ranges
        step = max(1, _BLOCK // shard.placement.shape[1])
        for key, target in shard.state().items():
            for file, held in self._sources:
                matrix = file.opened.get_slice(self._prefix + key)
                for start in range(0, len(held), step):
                    block = held[start : start + step]
                    if may_meet(block, wanted):
                        copy_common(target, wanted, matrix[start : start + len(block)], block)
        shard.zero_grad()
        for rows, values in self._gradients:
            shard.accumulate(rows, values)

    def _own_gradients(self, file: Any) -> Gradients:
        ids = file.get_tensor(self._prefix + "gradient_ids").long()
        inside, rows = locate(ids, self._shard.placement.ranges[0])
        return rows, file.get_tensor(self._prefix + "gradients")[inside]


def _misfit(problem: str) -> Unfit:
    return Unfit(f"{problem}. Load what the same tables saved.")
