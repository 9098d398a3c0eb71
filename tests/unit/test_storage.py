"""Atomic files and folders of shards, with no ranks."""

import contextlib
import dataclasses
import errno
import fcntl
import itertools
import json
import os
import re
import subprocess
import sys
import threading
import tracemalloc
import zlib
from pathlib import Path
from subprocess import PIPE

import pytest

from hvd._storage import (
    Busy,
    Format,
    Manifest,
    Missing,
    ShardFolder,
    Unfit,
    lock,
    locks,
    remove_drafts,
    replace_file,
)
from hvd._storage.files import checksum

FORMAT = Format("notes", 2, "notes.json", "notes", "take_notes", check=Path.read_bytes)
OLD, NEW = [b"first", b"second"], [b"one", b"", b"three"]


@contextlib.contextmanager
def write_shards(folder, contents):
    subfolder = folder.new_subfolder()
    with folder.saving(subfolder):
        yield (
            subfolder,
            {
                index: folder.write(
                    subfolder, index, lambda file, data=data: file.write_bytes(data)
                )
                for index, data in enumerate(contents)
            },
        )


def save(folder, contents):
    with write_shards(folder, contents) as written:
        folder.commit(*written)


def load(folder):
    shards = folder.read().shards
    for shard, saved in shards.items():
        folder.verify(shard, saved)
    return [(folder.path / shard).read_bytes() for shard in shards]


def edit(folder, /, **changes):
    folder.manifest_file.write_text(json.dumps(folder.read().fields | changes))


def fail_at_flush(patch, number):
    calls, fsync = itertools.count(), os.fsync

    def failing(descriptor):
        if next(calls) == number:
            raise KeyboardInterrupt  # since an OSError is passed over for a folder
        fsync(descriptor)

    patch.setattr(os, "fsync", failing)


@pytest.fixture
def folder(tmp_path):
    folder = ShardFolder(tmp_path / "not" / "yet", FORMAT)
    save(folder, OLD)
    return folder


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path, monkeypatch):
    file = tmp_path / "file"
    replace_file(file, b"old")
    fail_at_flush(monkeypatch, 0)
    with pytest.raises(KeyboardInterrupt):
        replace_file(file, b"new")
    assert (os.listdir(tmp_path), file.read_bytes()) == (["file"], b"old")
    replace_file(file, memoryview(b"new"))
    assert (os.listdir(tmp_path), file.read_bytes()) == (["file"], b"new")


def test_a_file_has_its_mode_less_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        replace_file(tmp_path / "usual", b"")
        replace_file(tmp_path / "private", b"", mode=0o600)
    finally:
        os.umask(before)
    modes = {file.name: file.stat().st_mode & 0o777 for file in tmp_path.iterdir()}
    assert modes == {"usual": 0o640, "private": 0o600}


def test_only_a_files_own_drafts_are_removed(tmp_path):
    for name in "a", "a.1f.partial", "a.old", "b.1f.partial":
        (tmp_path / name).touch()
    remove_drafts(tmp_path / "a")
    assert sorted(os.listdir(tmp_path)) == ["a", "a.old", "b.1f.partial"]


def test_a_checksum_holds_little_of_its_file(tmp_path):
    data = bytes(range(251)) * 70_000
    (tmp_path / "file").write_bytes(data)
    tracemalloc.start()
    try:
        assert checksum(tmp_path / "file") == (len(data), zlib.crc32(data))
        assert tracemalloc.get_traced_memory()[1] < len(data) / 4
    finally:
        tracemalloc.stop()


def test_a_save_replaces_the_last_and_what_killed_ones_left(folder):
    others = {"mine.txt", "notes-mine", "shards-0123456789abcdef"}
    for name in *others, "notes.json.1f.partial", "notes.json.lock":
        (folder.path / name).touch()
    killed = folder.new_subfolder()
    folder.write(killed, 0, lambda file: file.write_bytes(b"never committed"))
    assert load(folder) == OLD
    with write_shards(folder, NEW) as (subfolder, checksums):
        assert not (folder.path / killed).exists()
        folder.commit(subfolder, checksums)
    assert load(folder) == NEW
    assert set(os.listdir(folder.path)) == others | {"notes.json", subfolder}


# Three shards, their subfolder, the folder, the manifest's draft, and the folder after the rename.
@pytest.mark.parametrize(("flush", "expected"), list(enumerate([OLD] * 6 + [NEW])))
def test_a_save_that_is_cut_short_leaves_a_whole_one(folder, monkeypatch, flush, expected):
    fail_at_flush(monkeypatch, flush)
    with pytest.raises(KeyboardInterrupt):
        save(folder, NEW)
    assert load(folder) == expected
    assert len(os.listdir(folder.path)) == 2


def test_a_shard_that_was_written_elsewhere_stops_the_commit(folder):
    with (
        write_shards(folder, NEW[:1]) as (subfolder, checksums),
        pytest.raises(Missing, match="the file of rank 7 is not here"),
    ):
        folder.commit(subfolder, {4: checksums[0], 7: checksums[0]})
    assert load(folder) == OLD


def test_every_change_to_a_shard_is_noticed(folder):
    file, data = max(folder.path.glob("*/*")), OLD[-1]
    changes = [(data + b"\0", "is damaged: it has 7 bytes, not 6")]
    for at, byte in enumerate(data):
        changes.append((data[:at], f"is truncated: it has {at} bytes, not 6"))
        changes.append((data[:at] + bytes([byte ^ 1]) + data[at + 1 :], "is damaged: its checksum"))
    for changed, problem in changes:
        file.write_bytes(changed)
        with pytest.raises(Unfit, match=f"rank-00001.safetensors {problem}"):
            load(folder)
    file.unlink()
    with pytest.raises(Missing, match=r"rank-00001\.safetensors is missing"):
        load(folder)


def test_no_flipped_bit_in_the_manifest_loads_anything_else(folder):
    data = folder.manifest_file.read_bytes()
    for at, bit in itertools.product(range(len(data)), range(8)):
        folder.manifest_file.write_bytes(data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :])
        with pytest.raises(Unfit):
            load(folder)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"version": 3}, "its version is 3, and this hvd reads up to 2. Upgrade hvd"),
        ({"version": 1}, "notes.json is damaged"),
        ({"version": [2]}, "notes.json is damaged"),
        ({"format": "other"}, "not one of hvd's"),
        ({"folder": "../notes-0123456789abcdef"}, "notes.json is damaged"),
        ({"files": []}, "notes.json is damaged"),
        ({"files": [None]}, "notes.json is damaged"),
        ({"files": [{"bytes": 5}]}, "notes.json is damaged"),
    ],
)
def test_a_manifest_that_is_not_understood_is_refused_and_nothing_is_swept(
    folder, changes, problem
):
    edit(folder, **changes)
    before = set(folder.path.rglob("*"))
    with pytest.raises(Unfit, match=problem):
        folder.read()
    with folder.saving(subfolder := folder.new_subfolder()):
        pass
    assert set(folder.path.rglob("*")) - {folder.path / subfolder} == before


def test_a_path_without_a_save_is_refused(folder):
    for path in folder.path.parent, folder.path / "absent", folder.manifest_file:
        with pytest.raises(Missing, match=r"there is no notes\.json.* take_notes has written"):
            ShardFolder(path, FORMAT).read()


def test_an_earlier_version_loads_and_stays_until_it_is_replaced(tmp_path):
    migrations = {1: lambda fields: Manifest({Path(fields["file"]): None}, fields)}
    format = dataclasses.replace(FORMAT, migrations=migrations, old_files=re.compile(r"old-\d"))
    folder = ShardFolder(tmp_path, format)
    folder.manifest_file.write_text('{"format": "notes", "version": 1, "file": "old-0"}')
    (tmp_path / "old-0").write_bytes(b"old")
    with folder.reading():
        with write_shards(folder, NEW) as written:
            assert load(folder) == [b"old"]
            folder.commit(*written)
        assert (tmp_path / "old-0").exists()
    save(folder, NEW)
    assert load(folder) == NEW
    assert set(os.listdir(tmp_path)) == {"notes.json", folder.read().fields["folder"]}


def test_a_save_stays_while_it_is_read(folder):
    with folder.reading() as manifest:
        save(folder, NEW)
        save(folder, NEW)
        assert [(folder.path / shard).read_bytes() for shard in manifest.shards] == OLD
        assert len(os.listdir(folder.path)) == 3
    save(folder, NEW)
    assert len(os.listdir(folder.path)) == 2


def test_a_reader_that_is_overtaken_before_its_pin_gets_the_new_save(folder, monkeypatch):
    pin, saves = locks.pin, [NEW]

    def late_pin(file):
        if saves:
            save(folder, saves.pop())
        return pin(file)

    monkeypatch.setattr(locks, "pin", late_pin)
    with folder.reading() as manifest:
        assert [(folder.path / shard).read_bytes() for shard in manifest.shards] == NEW


def test_a_shard_that_would_not_open_does_not_replace_a_save(folder):
    def refuse(file):
        raise Unfit("header too large")

    with pytest.raises(Unfit, match="header too large"):
        save(ShardFolder(folder.path, dataclasses.replace(FORMAT, check=refuse)), NEW)
    assert (load(folder), len(os.listdir(folder.path))) == (OLD, 2)


def test_a_file_system_without_modes_or_locks_takes_saves(folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "not implemented")

    for owner, name in (Path, "chmod"), (fcntl, "flock"), (fcntl, "lockf"):
        monkeypatch.setattr(owner, name, refuse)
    with folder.reading():
        save(folder, NEW)
    assert (load(folder), len(os.listdir(folder.path))) == (NEW, 2)


class Job(threading.Thread):
    """A save that runs only when told to, as far as its next call on the folder."""

    def __init__(self, folder, contents):
        super().__init__(daemon=True)
        self.folder, self.contents, self.has_saved, self.has_ended = folder, contents, False, False
        self.may_go, self.has_stopped = threading.Semaphore(0), threading.Semaphore(0)
        self.start()

    def run(self):
        self.may_go.acquire()
        try:
            with contextlib.suppress(OSError, Unfit):
                save(self.folder, self.contents)
                self.has_saved = True
        finally:
            self.has_ended = True
            self.has_stopped.release()

    def advance(self, calls=1000):
        for _ in range(calls):
            if not self.has_ended:
                self.may_go.release()
                self.has_stopped.acquire()
                assert load(self.folder) in (OLD, [b"a"], [b"b"])  # as a kill here would leave it


def test_overlapping_saves_without_locks_always_leave_a_whole_one(folder, monkeypatch):
    def stopping(call):
        def stop_first(*args, **options):
            if isinstance(job := threading.current_thread(), Job):
                job.has_stopped.release()
                job.may_go.acquire()
            return call(*args, **options)

        return stop_first

    monkeypatch.setattr(locks, "lock", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for name in "glob", "mkdir", "read_bytes", "replace", "touch", "unlink":
        monkeypatch.setattr(Path, name, stopping(getattr(Path, name)))
    for name in "listdir", "rmdir":
        monkeypatch.setattr(os, name, stopping(getattr(os, name)))
    for first_calls, second_calls in itertools.product(range(24), repeat=2):
        first, second = Job(folder, [b"a"]), Job(folder, [b"b"])
        first.advance(first_calls)
        second.advance(second_calls)
        first.advance()
        second.advance()
        assert load(folder) in ([job.contents for job in (first, second) if job.has_saved] or [OLD])
        save(folder, OLD)
        assert len(os.listdir(folder.path)) == 2


def test_an_overtaken_save_lets_the_other_finish(folder):
    with contextlib.ExitStack() as first:
        first.enter_context(write_shards(folder, OLD))
        with write_shards(folder, NEW) as written:
            first.close()
            folder.commit(*written)
    assert load(folder) == NEW


def test_a_save_that_another_has_overtaken_says_so(folder):
    with write_shards(folder, OLD) as written:
        save(folder, NEW)  # a process is not kept out by its own lock
        with pytest.raises(Unfit, match=r"another job has saved .* a folder of its own"):
            folder.commit(*written)
    assert load(folder) == NEW


def test_a_lock_keeps_other_processes_out_until_its_holder_dies(tmp_path):
    file = tmp_path / "lock"
    source = """if True:
        import os, pathlib, sys, hvd._storage
        with hvd._storage.lock(pathlib.Path(sys.argv[1]), wait=False):
            os.fork() and print(flush=True)  # the child outlives its parent
            sys.stdin.read()
            os._exit(0)"""
    with subprocess.Popen([sys.executable, "-c", source, file], stdin=PIPE, stdout=PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(Busy), lock(file, wait=False):
            pass
        holder.kill()
        with lock(file, wait=True):
            assert file.exists()
    assert not file.exists()
