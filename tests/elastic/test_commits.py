"""The stored form of a commit, and the folder of HVD_COMMIT_DIR."""

import os
import pickle
import stat
import struct
import tempfile
import zlib
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from hvd.elastic._commits import encoding
from hvd.elastic._commits.folder import Folder
from hvd.launch._elastic import host_probes
from hvd.launch._elastic.commit_store import CommitStore

COUNT = """
    import os, sys
    import hvd
    os.environ["HVD_HOST"] = rank = os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK", "0"))
    os.environ["HVD_COMMIT_DIR"] = rank
    hvd.init()
    state = hvd.elastic.ObjectState(**{sys.argv[1]: 0})
    hvd.elastic.run(lambda state: hvd.rank() or print(state.step))(state)
"""


def as_documented(step, number, resumes=0, form=1):
    state = pickle.dumps({"attributes": {}, "values": {"step": step}})
    rest = struct.pack("<QQQ", number, resumes, len(state)) + state
    return b"\x89HVDCMT\n" + struct.pack("<II", form, zlib.crc32(rest)) + rest


def store(*commits):
    for host, data in enumerate(commits):
        if data is not None:
            Folder(Path(str(host))).write(0, data)


def test_the_greatest_version_on_any_host_wins(launch):
    damaged = as_documented(1, number=9)[:-1]
    store(None, as_documented(2, number=4), as_documented(3, number=4, resumes=1), damaged)
    Path("1/state-0.commit.left.partial").touch()
    result = launch(4, COUNT, "step")
    assert (result.returncode, result.stdout) == (0, "3\n")
    assert result.stderr.count("Resuming from another copy") == 1
    for host in "0123":
        assert os.listdir(host) == ["state-0.commit"]
        assert encoding.version_of(Folder(Path(host)).read(0)) == (4, 2)


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [
        (as_documented(1, 1)[:-1], "step", "There is no other copy"),
        (as_documented(1, 1, form=2), "step", "format 2, and this hvd reads format 1. Upgrade"),
        (as_documented(1, 1), "epoch", "holds ['step'], but this ObjectState has ['epoch']"),
    ],
    ids=["damaged", "newer", "another job's"],
)
def test_a_commit_that_cannot_be_used_is_not_overwritten(launch, data, name, message):
    store(data)
    result = launch(None, COUNT, name)
    assert result.returncode == 1
    assert message in result.stderr
    assert Path("0/state-0.commit").read_bytes() == data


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


def test_a_damaged_commit_that_only_horovodrun_sees_is_an_error(horovodrun):
    Folder(Path("launcher")).write(0, as_documented(1, 1)[:-1])
    env = {"HVD_COMMIT_DIR": "launcher"}
    result = horovodrun("--min-np", 1, script=COUNT.replace("sys.argv[1]", "'step'"), env=env)
    assert (result.returncode, result.stdout) == (1, "")
    assert "There is no other copy" in result.stderr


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
