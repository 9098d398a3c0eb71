"""The pinned releases, and the way to their commits. Imports no framework."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import hvd

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/surface.txt"))
WRITERS = 2  # the ranks that wrote a release's files


@contextlib.contextmanager
def next_commit():
    """The file of the next state to enter `elastic.run`. Only rank 0's is used. Collective."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, HVD_COMMIT_DIR=folder, HVD_RESUME="1"),
    ):
        # States are numbered as they enter, and a shared job has seen others.
        hvd.elastic.run(lambda state: None)(hvd.elastic.ObjectState(probe=0))
        numbers = [int(path.stem.removeprefix("state-")) for path in Path(folder).glob("*.commit")]
        yield Path(folder, f"state-{max(numbers, default=0) + 1}.commit")


def commit(state, target):
    with next_commit() as file:
        hvd.elastic.run(lambda state: state.commit())(state)
        if hvd.rank() == 0:
            shutil.copyfile(file, target)


def resume(state, source):
    with next_commit() as file:
        shutil.copyfile(source, file)
        hvd.elastic.run(lambda state: None)(state)
    return state
