"""The order in which the members of a process set save to a folder of shards, and check one.

The caller's `step()` surrounds local work, and must raise on all members if that raises on any.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from hvd import _collectives, _runtime
from hvd._process_set import ProcessSet
from hvd._storage.errors import Unfit
from hvd._storage.folder import Manifest, ShardFolder

Step = Callable[[], AbstractContextManager[object]]


def save_shards(
    operation: str, folder: ShardFolder, among: ProcessSet, step: Step, fill: Callable[[Path], None]
) -> None:
    """Have each member `fill` its file, and then make those files the folder's save.

    It costs five small collectives, and each member reads its file back once.
    """
    ranks = among.ranks or []
    index = ranks.index(_runtime.rank())
    subfolder = _collectives.broadcast_object(folder.new_subfolder(), ranks[0], operation, among)
    try:
        with step():
            if index == 0:
                folder.begin(subfolder)
        with step():
            checksum = folder.write(subfolder, index, fill)
        checksums = _collectives.allgather_object(checksum, operation, among)
        with step():
            if index == 0:
                folder.commit(subfolder, dict(zip(ranks, checksums, strict=True)))
    finally:
        if index == 0:
            folder.sweep()


def verify_shards(operation: str, folder: ShardFolder, among: ProcessSet, step: Step) -> Manifest:
    """The folder's manifest, once all shards match it. Each of n members reads every n-th shard."""
    with step():
        manifest = folder.read()
        for shard, checksum in list(manifest.shards.items())[among.rank() :: among.size()]:
            folder.verify(shard, checksum)
    firsts = _collectives.allgather_object(next(iter(manifest.shards)), operation, among)
    if len(set(firsts)) > 1:
        with step():
            raise Unfit("the ranks see different saves. Pass one path that all ranks share.")
    return manifest
