"""A checkpoint's folder of shards."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from safetensors import safe_open

from hvd import _storage
from hvd._process_set import global_process_set
from hvd.train._checkpoint.errors import step

FORMAT = _storage.Format(
    name="hvd-checkpoint",
    version=1,
    manifest="checkpoint.json",
    prefix="shards",
    written_by="save_checkpoint or fit",
    check=partial(safe_open, framework="pt"),
)


def prepare(path: Path) -> bool:
    """Whether `path` holds a checkpoint. Raises if none could be written there."""
    path.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=path):
        return (path / FORMAT.manifest).exists()


def replace(operation: str, path: Path, fill: Callable[[Path], None]) -> None:
    """Have each rank `fill` its file, and then make those files the checkpoint at `path`."""
    folder, own_step = _storage.ShardFolder(path, FORMAT), partial(step, operation, path)
    _storage.save_shards(operation, folder, global_process_set, own_step, fill)


@contextmanager
def verified_files(operation: str, path: Path) -> Iterator[list[Path]]:
    """The file of each rank that saved. Read them in a `step`, within this block."""
    folder, own_step = _storage.ShardFolder(path, FORMAT), partial(step, operation, path)
    with _storage.open_shards(operation, folder, global_process_set, own_step) as manifest:
        yield [path / shard for shard in manifest.shards]
