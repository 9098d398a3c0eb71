"""The stored form of a commit, and the folder of HVD_COMMIT_DIR."""

import os
import stat
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from hvd.elastic._commits import encoding
from hvd.elastic._commits.folder import Folder
from hvd.launch._elastic import host_probes
from hvd.launch._elastic.commit_store import CommitStore
from tests.elastic.stored import as_documented, store


def test_every_cut_and_every_changed_byte_is_noticed():
    data = bytes(encoding.pack(encoding.Version(7, 2), lambda file: file.write(b"the state")))
    encoding.check(data, "it")
    assert (encoding.version_of(data), encoding.state_in(data).read()) == ((7, 2), b"the state")
    for position, byte in enumerate(data):
        changed = data[:position] + bytes([byte ^ 16]) + data[position + 1 :]
        for wrong in (data[:position], changed):
            with pytest.raises(ValueError, match=r"^it "):
                encoding.check(wrong, "it")


def test_a_write_that_fails_leaves_the_last_commit(monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    store(as_documented(1, 1))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        store(as_documented(2, 2))
    assert [path.read_bytes() for path in Path("0").iterdir()] == [as_documented(1, 1)]


def test_commits_are_private():
    store(as_documented(1, 1))
    modes = [stat.S_IMODE(os.stat(path).st_mode) for path in ("0", "0/state-0.commit")]
    assert modes == [0o700, 0o600]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_commit_is_refused():
    store(as_documented(1, 1))
    os.chown("0/state-0.commit", 12345, 12345)
    with pytest.raises(ValueError, match="belongs to another user"):
        Folder(Path("0")).read(0)


def test_spare_copies_stay_if_the_last_commit_cannot_be_written_out(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "no such folder")
    probes = mock.Mock(return_value=[])
    monkeypatch.setattr(host_probes, "unreached", probes)
    store = CommitStore()
    store.variables_for(SimpleNamespace(placement=[SimpleNamespace(name="far", is_local=False)]))
    store.keep(0, as_documented(1, 1))
    assert "To resume on far, use HVD_COMMIT_DIR=" in store.hand_over()
    store.remove_spares(None, None)
    assert probes.call_args.args[0] == []
