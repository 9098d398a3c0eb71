"""What each release kept of a run: checkpoints within an epoch or of unlike ranks, and timings."""

import json
import shutil

import pytest

import hvd
from tests.compat import samples, samples_runs
from tests.compat.releases import HERE, WRITERS
from tests.train.oracle import assert_same


def pinned(name):
    """From the builds that could write it."""
    paths = sorted(HERE.glob(f"*/{name}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.parent.name)


@pinned("long-run")
@pytest.mark.parametrize("kept", [".", "step-00000005"])
def test_a_run_goes_on_from_within_an_epoch(on_ranks, tmp_path, path, kept):
    copy = shutil.copytree(path / kept, tmp_path / "copy")

    def run():
        model = samples.network()
        hvd.train.load_checkpoint(copy, model)
        steps = samples_runs.STOPPED_AT if kept == "." else 5
        assert_same(list(model.parameters()), samples_runs.train_alone(steps, WRITERS))
        assert_same(samples_runs.train(copy, 11), samples_runs.train_alone(11, WRITERS))

    on_ranks(WRITERS, run)
    assert sorted(each.name for each in copy.glob("step-*")) == ["step-00000010", "step-00000011"]


@pinned("unlike-ranks")
def test_each_rank_gets_its_own_values_back(on_ranks, path):
    def run():
        model, expected = samples.network(), samples_runs.own_network(hvd.rank())
        assert hvd.train.load_checkpoint(path, model) == {"line": 10 * hvd.rank()}
        assert_same(model.state_dict(), expected.state_dict())

    on_ranks(WRITERS, run)


@pinned("bench.json")
def test_a_benchmark_is_compared_with_a_saved_one(on_ranks, tmp_path, path):
    new = tmp_path / "new.json"
    on_ranks(WRITERS, lambda: samples_runs.benchmark("--compare", path, "-J", new))
    saved = [row["in_place"]["time_us"] for row in json.loads(path.read_text())["results"]]
    assert [row["old_time_us"] for row in json.loads(new.read_text())["results"]] == saved
