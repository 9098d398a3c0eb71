"""Saving tables per shard, and loading them at another number of ranks."""

import json
import resource
import shutil
import signal

import pytest

import horovod.torch as hvd
from hvd import parallel
from hvd.parallel import SGD, ShardedEmbeddingTables, Table
from parallel.support import close
from parallel.tables import backward, build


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


@pytest.mark.parametrize(("size", "sharding"), [(3, "div"), (4, "mod")])
def test_tables_resume_at_any_number_of_ranks(on_ranks, tmp_path, size, sharding):
    def resume(sharding):
        tables = build(sharding, seed=1)
        backward(tables, 5)  # which the load must drop
        tables.load(tmp_path)
        return finish(tables)

    on_ranks(2, save_in_mid_accumulation, tmp_path, "div")  # the next save replaces this one
    expected = on_ranks(size, save_in_mid_accumulation, tmp_path, sharding)[0]
    assert len(list(tmp_path.iterdir())) == size + 1
    close(on_ranks(size, resume, sharding)[0], expected, atol=0)
    for other in (1, "div"), (2, "mod"), (3, "mod"), (4, "div"):
        close(on_ranks(other[0], resume, other[1])[0], expected)


def test_a_damaged_or_foreign_save_changes_nothing_on_any_rank(on_ranks, tmp_path):
    def edit(**changes):
        def damage(folder):
            manifest = folder / "tables.json"
            manifest.write_text(json.dumps(json.loads(manifest.read_text()) | changes))

        return damage

    def last_file(folder):
        return max(folder.glob("*.safetensors"))

    def run(folder, kind, message, change):
        tables = build(seed=1) if change is None else ShardedEmbeddingTables([change])
        before = parallel.full_state_dict(tables)
        with pytest.raises(kind, match=message):
            tables.load(folder)
        close(parallel.full_state_dict(tables), before, atol=0)

    good = tmp_path / "good"
    on_ranks(2, lambda: build().save(good))
    first_file = min(good.glob("*.safetensors"))
    damages = [
        (lambda folder: (folder / "tables.json").unlink(), FileNotFoundError, "json is missing"),
        (lambda folder: last_file(folder).unlink(), FileNotFoundError, "safetensors is missing"),
        (lambda f: last_file(f).write_bytes(last_file(f).read_bytes()[:-8]), ValueError, "cannot"),
        (lambda folder: shutil.copy(first_file, last_file(folder)), ValueError, "lacks weight"),
        (lambda folder: (folder / "tables.json").write_text("{"), ValueError, "cannot read"),
        (edit(version=2), ValueError, "version 2 .* newer hvd"),
        (edit(token="../good/tables"), ValueError, "names no shards"),
        (edit(shards=1), ValueError, "lacks weight"),
    ]
    for number, (damage, kind, message) in enumerate(damages):
        damage(folder := shutil.copytree(good, tmp_path / str(number)))
        on_ranks(2, run, folder, kind, message, None)
    for table, message in [
        (Table("others", 2, 5, SGD(1)), "not 'others'"),
        (Table("tags", 3, 5, SGD(1)), r"shape of 'tags' is \[3, 5\]"),
        (Table("users", 41, 3, SGD(1)), "state of 'users'"),
    ]:
        on_ranks(2, run, good, ValueError, message, table)


def test_a_failed_save_leaves_the_last_one_whole(on_ranks, tmp_path):
    def run():
        saved, later = build(), build(seed=1)
        saved.save(tmp_path)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        if hvd.rank() == 1:  # as if its disk were full
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            with pytest.raises(OSError, match=r"cannot write .*1\.safetensors"):
                later.save(tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)
        later.load(tmp_path)
        close(later.state_dict(), saved.state_dict(), atol=0)

    on_ranks(2, run)
    assert len(list(tmp_path.iterdir())) == 3


def test_the_files_are_as_open_as_their_folder(on_ranks, tmp_path):
    tmp_path.chmod(0o750)
    on_ranks(2, lambda: build("mod").save(tmp_path))
    assert [file.stat().st_mode & 0o777 for file in tmp_path.glob("*.safetensors")] == [0o640] * 2
