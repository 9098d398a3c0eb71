"""The settings in settings.txt, by what a user sees of them."""

import json
import os
from pathlib import Path
from unittest import mock

import pytest
import yaml

import hvd
from tests.compat import surface
from tests.harness.launcher import horovodrun, plain_environment

__all__ = ["horovodrun", "plain_environment"]

SETTINGS = surface.read(Path(__file__).with_name("settings.txt"))
FLAGS, KEYS, VARIABLES = zip(*map(str.split, SETTINGS["tuning"]), strict=True)
TUNED = dict(f"HOROVOD_{each}".split("=") for each in VARIABLES)


def assignments(section):
    return dict(word.split("=") for line in SETTINGS[section] for word in line.split())


def sum_under(settings):
    hvd.shutdown()
    try:
        with mock.patch.dict(os.environ, settings):
            hvd.init()
            return hvd.allreduce(1, op=hvd.Sum)
    finally:
        hvd.shutdown()


@pytest.mark.parametrize("line", SETTINGS["read by init"], ids=surface.name_in)
def test_init_reads(on_ranks, line):
    name, *values = line.split()

    def run():
        with pytest.raises(ValueError, match=name):
            sum_under({name: "nonsense"})
        return [sum_under({name: value}) for value in values]

    assert on_ranks(1, run) == [[1] * len(values)]


def test_horovods_other_variables_do_no_harm(on_ranks):
    tuned = {name: TUNED[name] for name in TUNED.keys() - {"HOROVOD_SIZE", "HOROVOD_TIMELINE"}}
    assert on_ranks(2, sum_under, assignments("harmless") | tuned) == [2, 2]


def test_hvd_host_parts_the_ranks(on_ranks):
    def run():
        return hvd.local_size(), hvd.cross_size()

    assert on_ranks(2, run, hosts=["a", "b"]) == [(1, 2)] * 2


def test_hvd_shm_dir_is_where_the_memory_lies(on_ranks, tmp_path):
    def run():
        return str(tmp_path) in Path("/proc/self/maps").read_text()

    assert on_ranks(2, run, env={"HVD_SHM_DIR": tmp_path}) == [True, True]


def test_hvd_commit_dir_gets_the_commits(on_ranks, tmp_path):
    def run():
        hvd.elastic.run(lambda state: None)(hvd.elastic.ObjectState(step=0))

    on_ranks(2, run, env={"HVD_COMMIT_DIR": tmp_path})
    assert len(list(tmp_path.glob("state-*.commit"))) == 1


def test_horovod_timeline_names_the_trace(on_ranks, tmp_path):
    on_ranks(2, sum_under, {"HOROVOD_TIMELINE": str(tmp_path / "trace.json")})
    events = json.loads((tmp_path / "trace.json").read_text())
    assert {"NEGOTIATE_ALLREDUCE", "ALLREDUCE"} <= {event.get("name") for event in events}


@pytest.mark.parametrize("name", SETTINGS["read by horovodrun"])
def test_horovodrun_reads(name, monkeypatch):
    monkeypatch.setenv(name, "nonsense")
    status, output = surface.run_command("horovodrun", "--min-np", "1", "-H", "localhost:1", "true")
    assert status == 1
    assert name in output


def assert_a_rank_gets(expected, horovodrun, *flags):
    result = horovodrun("-np", 1, "-H", "localhost:1", *flags, "sh", "-c", "env -0 >environment")
    assert result.returncode == 0
    found = dict(each.split("=", 1) for each in Path("environment").read_text().split("\0")[:-1])
    expected = expected | assignments("given to ranks")
    assert {name: found.get(name) for name in expected} == expected


def test_flags_reach_the_ranks(horovodrun):
    assert_a_rank_gets(TUNED, horovodrun, *FLAGS)


def test_config_keys_reach_the_ranks(horovodrun):
    config = {}
    for key, value in (each.split("=") for each in KEYS):
        section, _, name = key.rpartition(".")
        (config.setdefault(section, {}) if section else config)[name] = yaml.safe_load(value)
    Path("config.yaml").write_text(yaml.safe_dump(config))
    assert_a_rank_gets(TUNED, horovodrun, "--config-file", "config.yaml")


def test_the_ranks_of_an_elastic_job_know_it(horovodrun):
    assert_a_rank_gets({"HOROVOD_ELASTIC": "1"}, horovodrun, "--min-np", 1)
