"""A checkpoint's folder of shards."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from hvd import _storage
from hvd._process_set import global_process_set
from hvd.train._checkpoint.errors import step

_FORMAT = _storage.Format(
    name="hvd-checkpoint",
    version=1,
    manifest="checkpoint.json",
    prefix="shards",
    written_by="save_checkpoint or fit",
)


def prepare(path: Path) -> bool:
    """Whether `path` holds a checkpoint. Raises if none could be written there."""
    path.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=path):
        return (path / _FORMAT.manifest).exists()


def replace(operation: str, path: Path, fill: Callable[[Path], None]) -> None:
    """Have each rank `fill` its file, and then make those files the checkpoint at `path`."""
    folder, own_step = _storage.ShardFolder(path, _FORMAT), partial(step, operation, path)
    _storage.save_shards(operation, folder, global_process_set, own_step, fill)


def verified_files(operation: str, path: Path) -> list[Path]:
    """The file of each rank that saved."""
    folder, own_step = _storage.ShardFolder(path, _FORMAT), partial(step, operation, path)
    manifest = _storage.verify_shards(operation, folder, global_process_set, own_step)
    return [path / shard for shard in manifest.shards]
