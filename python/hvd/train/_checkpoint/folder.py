"""The files of a checkpoint, and how they replace the last one's all at once.

Each save fills a new subfolder. Renaming the manifest, which names it, is the one step that counts.
"""

import contextlib
import json
import re
import secrets
import shutil
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

from hvd import _collectives, _runtime, _storage
from hvd.train._checkpoint.errors import Unfit, step

VERSION: Final = 1
MANIFEST: Final = "checkpoint.json"
_FORMAT: Final = "hvd-checkpoint"
_SUBFOLDER: Final = re.compile(r"shards-[0-9a-f]{16}")
_DAMAGED: Final = "Restore the checkpoint from a copy."


def prepare(path: Path) -> bool:
    """Whether `path` holds a checkpoint. Raises if none could be written there."""
    path.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=path):
        return (path / MANIFEST).exists()


def replace(operation: str, path: Path, write: Callable[[Path], None]) -> None:
    """Have each rank `write` its file, and then make those files the checkpoint at `path`."""
    is_root = _runtime.rank() == 0
    subfolder = path / _collectives.broadcast_object(f"shards-{secrets.token_hex(8)}", 0, operation)
    try:
        with step(operation, path):
            if is_root:
                _sweep(path)
                subfolder.mkdir(parents=True)
        with step(operation, path):
            subfolder.mkdir(parents=True, exist_ok=True)  # a network file system may lag
            file = _file(subfolder, _runtime.rank())
            write(file)
            _storage.finish_tensor_file(file)
            entry = {"bytes": file.stat().st_size, "crc32": _checksum(file)}
        entries = _collectives.allgather_object(entry, operation)
        with step(operation, path):
            if is_root:
                _commit(path, subfolder, entries)
    finally:
        if is_root:
            _sweep(path)


def verified_files(operation: str, path: Path) -> list[Path]:
    """The file of each rank that saved. The ranks share out the reading of every byte."""
    with step(operation, path):
        manifest = _read_manifest(path)
        entries = manifest["files"]
        files = [_file(path / manifest["folder"], rank) for rank in range(len(entries))]
        for file, entry in list(zip(files, entries, strict=True))[
            _runtime.rank() :: _runtime.size()
        ]:
            _verify(file, entry)
    if len(set(_collectives.allgather_object(manifest["folder"], operation))) > 1:
        with step(operation, path):
            raise Unfit("the ranks see different checkpoints. Pass one path that all ranks share.")
    return files


def _file(subfolder: Path, rank: int) -> Path:
    return subfolder / f"rank-{rank:05}.safetensors"


def _commit(path: Path, subfolder: Path, entries: list[dict[str, int]]) -> None:
    present = set(subfolder.iterdir())
    for rank in range(len(entries)):
        if _file(subfolder, rank) not in present:
            raise Unfit(f"the file of rank {rank} is not here. Pass one path that all ranks share.")
    manifest = {"format": _FORMAT, "version": VERSION, "folder": subfolder.name, "files": entries}
    draft = subfolder / MANIFEST
    draft.write_text(json.dumps(manifest, indent=1) + "\n")
    for written in draft, subfolder, path:
        _storage.flush(written)
    draft.replace(path / MANIFEST)
    _storage.flush(path)


def _sweep(path: Path) -> None:
    """Remove the subfolders of earlier and of unfinished saves, unless in doubt which those are."""
    with contextlib.suppress(OSError, Unfit):
        current = _read_manifest(path)["folder"] if (path / MANIFEST).exists() else None
        for entry in path.iterdir():
            if _SUBFOLDER.fullmatch(entry.name) and entry.name != current:
                shutil.rmtree(entry, ignore_errors=True)


def _read_manifest(path: Path) -> Any:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise Unfit(
            f"there is no {MANIFEST}. Pass a folder that save_checkpoint or fit has written."
        ) from None
    except ValueError as cause:
        raise Unfit(f"{MANIFEST} is truncated or damaged ({cause}). {_DAMAGED}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise Unfit(f"{MANIFEST} is not one of hvd's. Check the path.")
    match manifest:
        case {"version": int(version)} if version > VERSION:
            raise Unfit(f"its version is {version}, and this hvd reads {VERSION}. Upgrade hvd.")
        case {"version": 1, "folder": str(name), "files": [_, *_]} if _SUBFOLDER.fullmatch(name):
            return manifest
    raise Unfit(f"{MANIFEST} is damaged. {_DAMAGED}")


def _verify(file: Path, entry: dict[str, int]) -> None:
    name = f"{file.parent.name}/{file.name}"
    if not file.is_file():
        raise Unfit(f"it is incomplete: {name} is missing. {_DAMAGED}")
    if (size := file.stat().st_size) != entry["bytes"]:
        fault = "truncated" if size < entry["bytes"] else "damaged"
        raise Unfit(f"{name} is {fault}: it has {size} bytes, not {entry['bytes']}. {_DAMAGED}")
    if _checksum(file) != entry["crc32"]:
        raise Unfit(f"{name} is damaged: its checksum has changed. {_DAMAGED}")


def _checksum(file: Path) -> int:
    value = 0
    with file.open("rb") as stream:
        while data := stream.read(1 << 20):
            value = zlib.crc32(data, value)
    return value
