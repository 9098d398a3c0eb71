"""A folder of *shards*, one file from each rank, and a manifest that has their checksums.

Each save fills a new subfolder. Replacing the manifest, which names it, is the one step that
counts. Writers take turns, and a reader pins the save that it reads, so that no writer removes it.
Nothing here communicates. docs/formats.md describes the layout.

Without locks writers can overlap. So a save makes its manifest's *draft* before its subfolder, and
can commit only by renaming that. A sweep lists the subfolders, removes all drafts, and then reads
the manifest: a listed subfolder that is not the save by then can never become it.
"""

import contextlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hvd._storage import files, locks
from hvd._storage.errors import Busy, Missing, Unfit
from hvd._storage.files import Checksum

_MEND = "Restore the folder from a copy."
_OVERTAKEN = (
    "another job has saved there meanwhile, and the file system has no locks to make it wait. "
    "Give each job a folder of its own."
)


class Manifest(NamedTuple):
    shards: dict[Path, Checksum | None]  # in order, within the folder; None if the version had none
    fields: dict[str, Any]  # as stored

    @property
    def first_shard(self) -> Path:
        return next(iter(self.shards))


@dataclass(frozen=True)
class Format:
    """A kind of save. Kinds that differ in `manifest` and `prefix` can share a folder."""

    name: str
    version: int
    manifest: str  # the file's name
    prefix: str  # of the subfolders' names
    written_by: str  # the calls, for messages
    check: Callable[[Path], object]  # raises unless a load could open this shard
    # For each earlier version, what reads its fields. It gives None if they are damaged.
    migrations: Mapping[int, Callable[[dict[str, Any]], Manifest | None]] = field(
        default_factory=dict
    )
    old_files: re.Pattern[str] | None = None  # what earlier versions put beside the manifest


@dataclass(frozen=True)
class ShardFolder:
    """A save is `write` for each shard and then `commit`, while one process is `saving`."""

    path: Path
    format: Format

    @property
    def manifest_file(self) -> Path:
        return self.path / self.format.manifest

    def new_subfolder(self) -> str:
        return f"{self.format.prefix}-{secrets.token_hex(8)}"

    @contextlib.contextmanager
    def saving(self, subfolder: str) -> Iterator[None]:
        """Wait for other writers, and keep them out. Afterwards only the folder's save is left."""
        with contextlib.suppress(FileExistsError):
            self.path.mkdir(parents=True)
        with locks.lock(self.path / f"{self.format.manifest}.lock", wait=True):
            self._sweep()  # first, since the save may need the room
            try:
                self._draft(subfolder).touch()
                (self.path / subfolder).mkdir()
                yield
            finally:
                # Whoever removed the draft sweeps up too, and our sweep would stop that save.
                if self._draft(subfolder).exists() or self._is_current(subfolder):
                    self._sweep()
                else:
                    shutil.rmtree(self.path / subfolder, ignore_errors=True)

    def write(self, subfolder: str, index: int, fill: Callable[[Path], None]) -> Checksum:
        file = self.path / _shard(subfolder, index)
        file.parent.mkdir(parents=True, exist_ok=True)  # a network file system may lag
        fill(file)
        # safetensors ignores the umask, which the new subfolder's mode shows.
        with contextlib.suppress(OSError):  # CIFS and S3 mounts may have no modes
            file.chmod(file.parent.stat().st_mode & 0o666)
        files.flush(file)
        self.format.check(file)
        return files.checksum(file)

    def commit(self, subfolder: str, checksums: Mapping[int, Checksum]) -> None:
        """Make `subfolder` the save. `checksums` are by rank, in the order of the shards."""
        if not self._draft(subfolder).exists():
            raise Busy(_OVERTAKEN)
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
        self.publish(subfolder, fields)

    def publish(self, subfolder: str, fields: Mapping[str, Any]) -> None:
        """Replace the manifest, once all of `subfolder` is on the disk."""
        draft = self._draft(subfolder)
        try:
            with draft.open("r+b") as stream:  # which cannot bring back a removed draft
                stream.write((json.dumps(fields, indent=1) + "\n").encode())
            files.flush(draft)
            draft.replace(self.manifest_file)
        except FileNotFoundError:
            raise Busy(_OVERTAKEN) from None
        files.flush(self.path)

    @contextlib.contextmanager
    def reading(self) -> Iterator[Manifest]:
        """The folder's save. Its files stay meanwhile, even if another replaces it."""
        while True:
            manifest = self.read()
            with locks.pin(self.path / manifest.first_shard):
                if self.read().shards == manifest.shards:  # or the pin may have come too late
                    yield manifest
                    return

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

    def _sweep(self) -> None:
        """Remove the earlier and the unfinished saves that nobody reads, unless in doubt."""
        with contextlib.suppress(OSError, Unfit):
            names = set(os.listdir(self.path))
            files.remove_drafts(self.manifest_file)
            names -= self._names_in_use()
            for name in filter(self._is_subfolder, names):
                if not locks.is_pinned(self.path / _shard(name, 0)):
                    shutil.rmtree(self.path / name, ignore_errors=True)
            if self.format.old_files:
                old = [self.path / name for name in filter(self.format.old_files.fullmatch, names)]
                if not any(map(locks.is_pinned, old)):
                    for file in old:
                        file.unlink()

    def _is_current(self, subfolder: str) -> bool:
        """True when in doubt."""
        try:
            return subfolder in self._names_in_use()
        except (OSError, Unfit):
            return True

    def _names_in_use(self) -> set[str]:
        shards = self.read().shards if self.manifest_file.exists() else {}
        return {shard.parts[0] for shard in shards}

    def _draft(self, subfolder: str) -> Path:
        return self.path / f"{self.format.manifest}.{subfolder}.partial"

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
