"""A folder of *shards*, one file from each rank, and a manifest that has their checksums.

Each save fills a new subfolder. Replacing the manifest, which names it, is the one step that
counts. Nothing here communicates. docs/checkpoints.md describes the layout.
"""

import contextlib
import json
import re
import secrets
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hvd._storage import files
from hvd._storage.errors import Missing, Unfit
from hvd._storage.files import Checksum

_MEND = "Restore the folder from a copy."


class Manifest(NamedTuple):
    shards: dict[Path, Checksum | None]  # in order, within the folder; None if the version had none
    fields: dict[str, Any]  # as stored


@dataclass(frozen=True)
class Format:
    """A kind of save. Kinds that differ in `manifest` and `prefix` can share a folder."""

    name: str
    version: int
    manifest: str  # the file's name
    prefix: str  # of the subfolders' names
    written_by: str  # the calls, for messages
    # For each earlier version, what reads its fields. It gives None if they are damaged.
    migrations: Mapping[int, Callable[[dict[str, Any]], Manifest | None]] = field(
        default_factory=dict
    )
    old_files: re.Pattern[str] | None = None  # what earlier versions put beside the manifest


@dataclass(frozen=True)
class ShardFolder:
    """A save is `begin`, `write` for each shard, `commit` and `sweep`."""

    path: Path
    format: Format

    @property
    def manifest_file(self) -> Path:
        return self.path / self.format.manifest

    def new_subfolder(self) -> str:
        return f"{self.format.prefix}-{secrets.token_hex(8)}"

    def begin(self, subfolder: str) -> None:
        self.sweep()  # first, since the save may need the room
        (self.path / subfolder).mkdir(parents=True)

    def write(self, subfolder: str, index: int, fill: Callable[[Path], None]) -> Checksum:
        file = self.path / _shard(subfolder, index)
        file.parent.mkdir(parents=True, exist_ok=True)  # a network file system may lag
        fill(file)
        # safetensors ignores the umask, which the new subfolder's mode shows.
        file.chmod(file.parent.stat().st_mode & 0o666)
        files.flush(file)
        return files.checksum(file)

    def commit(self, subfolder: str, checksums: Mapping[int, Checksum]) -> None:
        """Make `subfolder` the save. `checksums` are by rank, in the order of the shards."""
        present = set((self.path / subfolder).iterdir())
        for index, rank in enumerate(checksums):
            if self.path / _shard(subfolder, index) not in present:
                raise Missing(
                    f"the file of rank {rank} is not here. Pass one path that all ranks share."
                )
        files.flush(self.path / subfolder)
        files.flush(self.path)
        fields = {
            "format": self.format.name,
            "version": self.format.version,
            "folder": subfolder,
            "files": [checksum._asdict() for checksum in checksums.values()],
        }
        files.replace_file(self.manifest_file, (json.dumps(fields, indent=1) + "\n").encode())

    def sweep(self) -> None:
        """Remove the files of earlier and of unfinished saves, unless in doubt which those are."""
        old_files = self.format.old_files
        with contextlib.suppress(OSError, Unfit):
            files.remove_drafts(self.manifest_file)
            shards = self.read().shards if self.manifest_file.exists() else {}
            in_use = {self.path / shard.parts[0] for shard in shards}
            for entry in set(self.path.iterdir()) - in_use:
                if self._is_subfolder(entry.name):
                    shutil.rmtree(entry, ignore_errors=True)
                elif old_files and old_files.fullmatch(entry.name):
                    entry.unlink()

    def read(self) -> Manifest:
        name, newest = self.format.manifest, self.format.version
        try:
            fields = json.loads(self.manifest_file.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise Missing(
                f"there is no {name}. Pass a folder that {self.format.written_by} has written."
            ) from None
        except ValueError as cause:
            raise Unfit(f"{name} is truncated or damaged ({cause}). {_MEND}") from None
        if not isinstance(fields, dict) or fields.get("format") != self.format.name:
            raise Unfit(f"{name} is not one of hvd's. Check the path.")
        readers = {**self.format.migrations, newest: self._parse}
        match fields.get("version"):
            case int(version) if version > newest:
                raise Unfit(
                    f"its version is {version}, and this hvd reads up to {newest}. Upgrade hvd."
                )
            case int(version) if version in readers and (manifest := readers[version](fields)):
                return manifest
        raise Unfit(f"{name} is damaged. {_MEND}")

    def verify(self, shard: Path, saved: Checksum | None) -> None:
        if not (self.path / shard).is_file():
            raise Missing(f"it is incomplete: {shard} is missing. {_MEND}")
        if saved is None:
            return
        found = files.checksum(self.path / shard)
        if found.bytes != saved.bytes:
            fault = "truncated" if found.bytes < saved.bytes else "damaged"
            raise Unfit(
                f"{shard} is {fault}: it has {found.bytes} bytes, not {saved.bytes}. {_MEND}"
            )
        if found != saved:
            raise Unfit(f"{shard} is damaged: its checksum has changed. {_MEND}")

    def _parse(self, fields: dict[str, Any]) -> Manifest | None:
        match fields:
            case {"folder": str(name), "files": [_, *_] as entries} if self._is_subfolder(name):
                with contextlib.suppress(KeyError, TypeError, ValueError):
                    sums = [Checksum(int(each["bytes"]), int(each["crc32"])) for each in entries]
                    return Manifest({_shard(name, i): each for i, each in enumerate(sums)}, fields)
        return None

    def _is_subfolder(self, name: str) -> bool:
        return bool(re.fullmatch(rf"{self.format.prefix}-[0-9a-f]{{16}}", name))


def _shard(subfolder: str, index: int) -> Path:
    return Path(subfolder, f"rank-{index:05}.safetensors")
