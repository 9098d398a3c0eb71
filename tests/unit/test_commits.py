"""The stored form of a commit, and the folder of HVD_COMMIT_DIR."""

import contextlib
import io
import os
import stat
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from hvd.elastic._commits import Call, Damaged, Label, Version, encoding
from hvd.elastic._commits.folder import Folder
from hvd.launch._elastic import host_probes
from hvd.launch._elastic.commit_store import CommitStore
from tests.elastic.stored import as_documented, store

LABEL = Label(Version(7, 2), True, Call("train in a.py", "1", "2", "3", "4", 5))
PACKED = bytes(encoding.pack(LABEL, lambda file: file.write(b"the state")))


def test_a_commit_holds_its_label_and_its_state():
    encoding.check(PACKED, "it")
    assert (encoding.label_of(PACKED), encoding.state_in(PACKED).read()) == (LABEL, b"the state")
    assert encoding.read_label(file := io.BytesIO(PACKED), "it") == LABEL
    assert file.read() == b"the state"


@pytest.mark.parametrize("data", [PACKED, as_documented(1, 1)], ids=["format 2", "format 1"])
def test_every_cut_and_every_changed_byte_is_noticed(data):
    for position, byte in enumerate(data):
        changes = (bytes([byte ^ bits]) for bits in (1, 2, 3, 16, 255))
        for end in (b"", *(change + data[position + 1 :] for change in changes)):
            with pytest.raises(Damaged, match=r"^it "):
                encoding.check(data[:position] + end, "it")
            with contextlib.suppress(Damaged):
                label = encoding.read_label(io.BytesIO(data[:position] + end), "it")
                assert label == encoding.label_of(data)


def test_spare_copies_lie_where_a_logout_leaves_them(monkeypatch):
    monkeypatch.delenv("HVD_SHM_DIR", raising=False)
    job = SimpleNamespace(placement=[SimpleNamespace(name="far", is_local=False)])
    (value,) = CommitStore().variables_for(job).values()
    assert value.startswith('["/var/tmp/hvd-commits-')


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
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError("No space left on device")))
    probes = mock.Mock(return_value=[])
    monkeypatch.setattr(host_probes, "unreached", probes)
    store = CommitStore()
    store.variables_for(SimpleNamespace(placement=[SimpleNamespace(name="far", is_local=False)]))
    store.keep(0, as_documented(1, 1))
    assert "To resume on far, use HVD_COMMIT_DIR=" in store.hand_over()
    store.remove_spares(None, None)
    assert probes.call_args.args[0] == []
