"""The last few checkpoints, each in a subfolder that is a checkpoint's folder itself.

The files are hard links, so keeping a checkpoint writes nothing but a manifest. That has the mark
`kept`, without which no checkpoint is ever removed or replaced here.
"""

import contextlib
import os
import re
import shutil
from pathlib import Path

from hvd import _runtime
from hvd._storage import ShardFolder, Unfit, flush
from hvd.train._checkpoint.errors import step
from hvd.train._checkpoint.folder import FORMAT


def keep(operation: str, path: Path, steps: int, count: int) -> None:
    """Keep the checkpoint at `path` as that of so many `steps`, and `count` - 1 earlier ones."""
    with step(operation, path):
        if _runtime.rank() == 0:
            _link(ShardFolder(path, FORMAT), ShardFolder(path / f"step-{steps:08}", FORMAT))
            _prune(path, steps, count)


def _link(source: ShardFolder, target: ShardFolder) -> None:
    if target.manifest_file.exists() and not _is_kept(target):
        raise Unfit(
            f"the checkpoint is saved, but cannot be kept: {target.path.name} holds one that "
            "keep_last did not put there. Move that elsewhere."
        )
    with source.reading() as manifest, target.saving(subfolder := manifest.fields["folder"]):
        for shard in manifest.shards:
            try:
                os.link(source.path / shard, target.path / shard)
            except OSError:  # CIFS and S3 mounts may have no links
                shutil.copyfile(source.path / shard, target.path / shard)
                flush(target.path / shard)
        for folder in target.path / subfolder, target.path, source.path:
            flush(folder)
        target.publish(subfolder, manifest.fields | {"kept": True})


def _prune(path: Path, steps: int, count: int) -> None:
    """Later steps than this are another run's, or were undone by hand, and so are left alone."""
    earlier = {
        int(match[1]): ShardFolder(entry, FORMAT)
        for entry in path.iterdir()
        if (match := re.fullmatch(r"step-([0-9]{8,})", entry.name))
        and int(match[1]) < steps
        and not entry.is_symlink()
    }
    folders = [earlier[number] for number in sorted(earlier, reverse=True)]
    surplus = list(filter(_is_kept, folders))[count - 1 :]
    for folder in [*surplus, *filter(_is_remnant, folders)]:
        # As after any save, the shards go that no manifest names and that nobody reads.
        with contextlib.suppress(OSError):
            with folder.saving(folder.new_subfolder()):
                if _is_kept(folder):
                    folder.manifest_file.unlink()
            folder.path.rmdir()  # unless it has other files


def _is_kept(folder: ShardFolder) -> bool:
    try:
        return folder.read().fields.get("kept") is True
    except (OSError, Unfit):
        return False


def _is_remnant(folder: ShardFolder) -> bool:
    """What a kill has left, or a removal while the shards were being read."""
    return not folder.manifest_file.exists() and any(folder.path.glob(f"{FORMAT.prefix}-*"))
