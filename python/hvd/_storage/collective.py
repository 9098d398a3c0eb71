"""The order in which the members of a process set save to a folder of shards, and read one.

The caller's `step()` surrounds local work, and must raise on all members if that raises on any.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import cast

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
    with ExitStack() as held:
        with step():
            if index == 0:
                held.enter_context(folder.saving(subfolder))
        with step():
            checksum = folder.write(subfolder, index, fill)
        checksums = _collectives.allgather_object(checksum, operation, among)
        with step():
            if index == 0:
                folder.commit(subfolder, dict(zip(ranks, checksums, strict=True)))


@contextmanager
def open_shards(
    operation: str, folder: ShardFolder, among: ProcessSet, step: Step
) -> Iterator[Manifest]:
    """The folder's manifest, once all shards match it. Each of n members reads every n-th shard.

    The first member keeps the files from being removed, so the block must end with a `step`.
    """
    ranks = among.ranks or []
    index = ranks.index(_runtime.rank())
    with ExitStack() as held:
        with step():
            pinned = held.enter_context(folder.reading()) if index == 0 else None
        manifest = cast(Manifest, _collectives.broadcast_object(pinned, ranks[0], operation, among))
        with step():
            # Another manifest is no proof, since a newer save may have replaced this one.
            is_here = (folder.path / manifest.first_shard).exists()
            if not is_here and folder.read().shards != manifest.shards:
                raise Unfit("the ranks see different saves. Pass one path that all ranks share.")
            for shard, checksum in list(manifest.shards.items())[index :: len(ranks)]:
                folder.verify(shard, checksum)
        yield manifest
