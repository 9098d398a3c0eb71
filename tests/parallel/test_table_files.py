"""Saving tables per shard, and loading them at another number of ranks."""

import json
import os
import resource
import shutil
import signal
import zlib
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import horovod.torch as hvd
from hvd import parallel
from hvd.parallel import SGD, ShardedEmbeddingTables, Table
from hvd.train import load_checkpoint, save_checkpoint
from tests.parallel.support import close, process_set
from tests.parallel.tables import backward, build

VERSION_1 = Path(__file__).parents[1] / "compat/earlier/tables"


def save_in_mid_accumulation(folder, sharding):
    """Returns the state after the step that follows."""
    tables = build(sharding)
    backward(tables, 0, ranks=12)
    tables.step()
    backward(tables, 1, ranks=12)
    tables.save(folder)
    return finish(tables)


def finish(tables):
    backward(tables, 2, ranks=12)
    tables.step()
    return parallel.full_state_dict(tables)


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def shards_in(folder):
    return sorted(folder.rglob("*.safetensors"))


def rewrite(file, change):
    file.write_bytes(change(file.read_bytes()))


def edit(**changes):
    def damage(folder):
        manifest = folder / "tables.json"
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | changes))

    return damage


def turn_into_version_1(folder):
    """By the manual's account of both versions."""
    shards, token = shards_in(folder), "0123456789abcdef"
    with safe_open(shards[0], "pt") as first:
        notes = json.loads(first.metadata()["hvd"])
    for index, shard in enumerate(shards):
        shard.rename(folder / f"tables-{token}-{index}.safetensors")
    shards[0].parent.rmdir()
    manifest = {"format": "hvd.parallel.tables", "version": 1, "token": token}
    (folder / "tables.json").write_text(json.dumps(manifest | {"shards": len(shards)} | notes))


def assert_refused(folder, kind, message, table=None):
    tables = build(seed=1) if table is None else ShardedEmbeddingTables([table])
    before = parallel.full_state_dict(tables)
    prefix = f"^ShardedEmbeddingTables.load on rank {hvd.rank()}: .*"
    with pytest.raises(kind, match=prefix + message):
        tables.load(folder)
    close(parallel.full_state_dict(tables), before, atol=0)


def assert_whole(folder, seed=0):
    tables = build(seed=seed + 1)
    tables.load(folder)
    close(tables.state_dict(), build(seed=seed).state_dict(), atol=0)


@pytest.fixture
def saved(on_ranks, tmp_path):
    folder = tmp_path / "saved"
    on_ranks(2, lambda: build().save(folder))
    return folder


@pytest.mark.parametrize(("size", "sharding"), [(3, "div"), (4, "mod")])
def test_tables_resume_at_any_number_of_ranks(on_ranks, tmp_path, size, sharding):
    def resume(sharding):
        tables = build(sharding, seed=1)
        backward(tables, 5)  # which the load must drop
        tables.load(tmp_path)
        return finish(tables)

    on_ranks(2, save_in_mid_accumulation, tmp_path, "div")  # the next save replaces this one
    expected = on_ranks(size, save_in_mid_accumulation, tmp_path, sharding)[0]
    assert len(files_in(tmp_path)) == size + 1
    close(on_ranks(size, resume, sharding)[0], expected, atol=0)
    for other in (1, "div"), (2, "mod"), (3, "mod"), (4, "div"):
        close(on_ranks(other[0], resume, other[1])[0], expected)


def test_the_manifest_is_as_documented(saved):
    shards = shards_in(saved)
    assert [shard.name for shard in shards] == ["rank-00000.safetensors", "rank-00001.safetensors"]
    contents = [shard.read_bytes() for shard in shards]
    assert json.loads((saved / "tables.json").read_text()) == {
        "format": "hvd.parallel.tables",
        "version": 2,
        "folder": shards[0].parent.name,
        "files": [{"bytes": len(data), "crc32": zlib.crc32(data)} for data in contents],
    }


def flip(shard, position):
    def flipped(data):
        data = bytearray(data)
        data[position] ^= 1
        return data

    return lambda folder: rewrite(shards_in(folder)[shard], flipped)


def cut_last_shard(folder):
    rewrite(shards_in(folder)[-1], lambda data: data[:-8])


def drop_last_checksum(folder):
    edit(files=json.loads((folder / "tables.json").read_text())["files"][:-1])(folder)


DAMAGES = [
    (lambda f: (f / "tables.json").unlink(), FileNotFoundError, "there is no tables.json"),
    (lambda f: shards_in(f)[-1].unlink(), FileNotFoundError, "1.safetensors is missing"),
    (lambda f: (f / "tables.json").write_text("{"), ValueError, "json is truncated or damaged"),
    (edit(version=3), ValueError, "version is 3, and this hvd reads up to 2. Upgrade hvd"),
]
DAMAGES_BY_VERSION = {
    1: [
        (cut_last_shard, ValueError, "cannot read .*1.safetensors"),
        (lambda f: shutil.copy(*shards_in(f)), ValueError, "lacks weight"),
        (edit(token="../saved/tables"), ValueError, "tables.json is damaged"),
        (edit(shards=0), ValueError, "tables.json is damaged"),
        (edit(shards=1), ValueError, "lacks weight"),
        (edit(tables=[{}]), ValueError, "cannot read its list of tables"),
        (edit(version=2), ValueError, "tables.json is damaged"),
    ],
    2: [
        (flip(1, -1), ValueError, "00001.safetensors is damaged: its checksum"),
        (flip(0, 40), ValueError, "00000.safetensors is damaged: its checksum"),  # in the header
        (cut_last_shard, ValueError, "00001.safetensors is truncated"),
        (lambda f: shutil.copy(*shards_in(f)), ValueError, "00001.safetensors is damaged"),
        (edit(folder="../saved"), ValueError, "tables.json is damaged"),
        (drop_last_checksum, ValueError, "lacks weight"),
        (edit(version=1), ValueError, "tables.json is damaged"),
    ],
}


@pytest.mark.parametrize("version", [1, 2])
def test_a_damaged_or_foreign_save_changes_nothing_on_any_rank(on_ranks, saved, tmp_path, version):
    if version == 1:
        turn_into_version_1(saved)
    on_ranks(3, assert_whole, saved)
    for number, (damage, kind, message) in enumerate(DAMAGES + DAMAGES_BY_VERSION[version]):
        damage(folder := shutil.copytree(saved, tmp_path / str(number)))
        for size in 1, 3:  # a rank that checks both shards, and one that checks none
            on_ranks(size, assert_refused, folder, kind, message)
    for table, message in [
        (Table("others", 2, 5, SGD(1)), "not 'others'"),
        (Table("tags", 3, 5, SGD(1)), r"shape of 'tags' is \[3, 5\]"),
        (Table("users", 41, 3, SGD(1)), "state of 'users'"),
    ]:
        on_ranks(2, assert_refused, saved, ValueError, message, table)


def test_ranks_that_pass_different_folders_are_refused(on_ranks, saved, tmp_path):
    def run():
        build().save(tmp_path / "other")
        own = [saved, tmp_path / "other"][hvd.rank()]
        assert_refused(own, ValueError, "the ranks see different saves")
        with pytest.raises(FileNotFoundError, match="the file of rank 1 is not here"):
            build(seed=1).save(own)
        with pytest.raises(TypeError, match="NoneType"):
            build(seed=1).save([saved, None][hvd.rank()])
        assert_whole(saved)

    on_ranks(2, run)


@pytest.mark.parametrize("version", [1, 2])
def test_a_failed_save_leaves_the_last_one_whole(on_ranks, saved, version):
    def run():
        later = build(seed=1)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        if hvd.rank() == 1:  # as if its disk were full
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            with pytest.raises(OSError, match=r"cannot write .*1\.safetensors"):
                later.save(saved)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)
        assert_whole(saved)

    if version == 1:
        turn_into_version_1(saved)
    before = set(saved.rglob("*"))
    on_ranks(2, run)
    assert set(saved.rglob("*")) == before


def test_saving_over_version_1_removes_its_files_and_no_others(on_ranks, saved):
    turn_into_version_1(saved)
    (saved / "tables-fedcba9876543210-manifest").touch()  # as a killed save left it
    (saved / "tables-mine.safetensors").touch()
    on_ranks(2, lambda: build(seed=5).save(saved))
    names = {file.name for file in files_in(saved)} - {"tables.json", "tables-mine.safetensors"}
    assert names == {"rank-00000.safetensors", "rank-00001.safetensors"}
    assert (saved / "tables-mine.safetensors").exists()
    on_ranks(3, assert_whole, saved, 5)


def test_a_checkpoint_can_share_the_folder(on_ranks, saved):
    def run():
        model = torch.nn.Linear(2, 2)
        save_checkpoint(saved, model, state=7)
        assert_whole(saved)
        build().save(saved)
        assert load_checkpoint(saved, model) == 7

    on_ranks(2, run)


def test_a_process_set_without_rank_0_saves_and_loads(on_ranks, tmp_path):
    def run():
        members = process_set([1, 2])
        if members.included():
            first, second = (build(seed=seed, process_set=members) for seed in (0, 1))
            first.save(tmp_path)
            second.load(tmp_path)
            close(second.state_dict(), first.state_dict(), atol=0)
        hvd.barrier()
        assert_whole(tmp_path)

    on_ranks(3, run)


@pytest.mark.parametrize(("umask", "mode"), [(0o027, 0o640), (0o077, 0o600)])
def test_the_files_are_as_open_as_the_umask_allows(on_ranks, tmp_path, umask, mode):
    def run():
        before = os.umask(umask)
        try:
            build("mod").save(tmp_path)
        finally:
            os.umask(before)

    tmp_path.chmod(0o750)
    on_ranks(2, run)
    assert [file.stat().st_mode & 0o777 for file in files_in(tmp_path)] == [mode] * 3
