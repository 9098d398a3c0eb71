"""Which state a call of `run` resumes, when a script has several or the folder has another's."""

import os
import re
from pathlib import Path
from unittest import mock

import pytest

import hvd
from hvd.elastic import ObjectState
from tests.elastic.stored import as_new_job, new_job


class Killed(Exception):
    pass


def steps(state, name, stop):
    """Take three steps. Returns whose steps the state had to begin with."""
    found = state.done
    while len(state.done) < 3:
        state.done += name
        state.commit()
        if state.done == stop:
            raise Killed
    return found


train = hvd.elastic.run(steps)
train_too = hvd.elastic.run(lambda *args: steps(*args))
unnamed = hvd.elastic.run(lambda state, get: steps(state, *get()))


def two_functions(names, stop):
    phases = {"a": train, "b": train_too}
    return [phases[name](ObjectState(done=""), name, stop()) for name in names]


def two_lines(names, stop):
    found = []
    if "a" in names:
        found.append(unnamed(ObjectState(done=""), lambda: ("a", stop())))
    if "b" in names:
        found.append(unnamed(ObjectState(done=""), lambda: ("b", stop())))
    return found


def a_loop(names, stop):
    def phase(get):
        return unnamed(ObjectState(done=""), get)

    found = []
    for name in names:
        found += [phase(lambda name=name: (name, stop()))]
    return found


def a_while_loop(names, stop):
    found = []
    while names:
        found += [unnamed(ObjectState(done=""), lambda name=names[0]: (name, stop()))]
        names = names[1:]
    return found


@pytest.mark.parametrize("script", [two_functions, two_lines, a_loop, a_while_loop])
@pytest.mark.parametrize(("again", "expected"), [("b", ["bb"]), ("ab", ["aaa", "bb"])])
def test_a_restart_may_skip_a_finished_phase(on_ranks, tmp_path, script, again, expected):
    def job(names, stop):
        try:
            return as_new_job(script, names, lambda: stop)
        except Killed:
            return None

    env = {"HVD_COMMIT_DIR": tmp_path}
    assert on_ranks(2, job, "ab", "bb", env=env) == [None] * 2
    assert on_ranks(2, job, again, None, env=env) == [expected] * 2


def test_a_restart_gives_a_new_phase_only_a_state_that_it_shares(horovodrun):
    script = """
        import os, signal
        import hvd
        hvd.init()

        @hvd.elastic.run
        def train(state):
            print(phase, "from", state.step, flush=True)
            state.step += 1
            state.commit()

        shared = hvd.elastic.ObjectState(step=10)
        for phase in "ab":
            if not os.path.exists(phase):
                train(hvd.elastic.ObjectState(step=0))
                train(shared)
                open(phase, "w").close()
                if phase == "a":
                    os.kill(os.getpid(), signal.SIGKILL)
    """
    result = horovodrun("--min-np", 1, "--blacklist-cooldown-range", 1, 1, script=script)
    assert result.returncode == 0
    starts = ["a from 0", "a from 10", "b from 0", "b from 11"]
    assert re.findall(r". from \d+", result.stdout) == starts


def test_one_state_may_pass_through_several_functions(on_ranks, tmp_path):
    def script(functions):
        state = ObjectState(done="")
        return [(train, train_too)[index](state, "a", None) for index in functions]

    def job(functions):
        return as_new_job(script, functions)

    env = {"HVD_COMMIT_DIR": tmp_path}
    assert on_ranks(1, job, [0, 1], env=env) == [["", "aaa"]]
    assert on_ranks(1, job, [0, 1], env=env) == [["aaa", "aaa"]]


@pytest.mark.parametrize(
    ("function", "name", "reason"),
    [(1, "a", "committed from another call, of steps"), (0, "b", "with other arguments")],
)
def test_other_work_is_refused_a_finished_jobs_commit(on_ranks, tmp_path, function, name, reason):
    def job(function, name, settings):
        try:
            with mock.patch.dict(os.environ, settings):
                return as_new_job((train, train_too)[function], ObjectState(done=""), name, None)
        except ValueError as error:
            return str(error)

    env = {"HVD_COMMIT_DIR": tmp_path}
    assert on_ranks(2, job, 0, "a", {}, env=env) == ["", ""]
    stored = (tmp_path / "state-0.commit").read_bytes()
    for message in on_ranks(2, job, function, name, {}, env=env):
        assert reason in message
        assert "HVD_COMMIT_DIR" in message
    assert (tmp_path / "state-0.commit").read_bytes() == stored
    assert on_ranks(2, job, function, name, {"HVD_RESUME": "1"}, env=env) == ["aaa", "aaa"]


def test_an_edited_script_resumes_only_unfinished_work(launch):
    script = """
        import sys
        import hvd
        hvd.init()

        @hvd.elastic.run
        def train(state):
            print(state.step)
            state.step += 1
            state.commit()
            {}

        {}(hvd.elastic.ObjectState(step=0))
    """
    edits = [("sys.exit()", "train"), ("", "result = train"), ("pass", "result = train")]
    results = [launch(None, script.format(*edit), env={"HVD_COMMIT_DIR": "c"}) for edit in edits]
    assert [result.stdout for result in results] == ["0\n", "1\n", ""]
    assert "train in script.py has no commit in" in results[0].stderr
    assert "train in script.py resumes from commit 1 in" in results[1].stderr
    assert "that job has finished, and had another script" in results[2].stderr


def test_another_command_line_gets_no_phase_of_a_finished_job(on_ranks, tmp_path):
    def job(data):
        found = []
        with new_job(), mock.patch("sys.argv", ["train.py", data]):
            try:
                for name in "ab":
                    found.append(train(ObjectState(done=""), name, None))
            except ValueError as error:
                found.append("command line" in str(error))
        return found

    for data, found in ("cats", ["", ""]), ("dogs", [True]), ("cats", ["aaa", "bbb"]):
        assert on_ranks(2, job, data, env={"HVD_COMMIT_DIR": tmp_path}) == [found] * 2


def test_a_start_that_never_trained_does_not_override_a_corrected_script(on_ranks, tmp_path):
    def job(rate):
        return as_new_job(hvd.elastic.run(lambda state: state.rate), ObjectState(rate=rate))

    for rate in (0.1, 0.5):
        assert on_ranks(2, job, rate, env={"HVD_COMMIT_DIR": tmp_path}) == [rate] * 2
    assert os.listdir(tmp_path) == ["state-0.commit"]


def test_a_folder_that_horovodrun_left_must_be_there(on_ranks, tmp_path):
    def job():
        with pytest.raises(ValueError, match="no host of this job has a commit"):
            as_new_job(train, ObjectState(done=""), "a", None)

    on_ranks(2, job, env={"HVD_COMMIT_DIR": tmp_path / "hvd-commits-0123456789abcdef"})


def test_a_folder_takes_one_job_at_a_time(on_ranks, horovodrun, tmp_path):
    def hold():
        hvd.elastic.run(lambda state: None)(ObjectState())

    def intrude():
        with pytest.raises(RuntimeError, match="another job is committing to"):
            as_new_job(hold)

    env = {"HVD_COMMIT_DIR": str(tmp_path / "commits")}
    on_ranks(1, hold, env=env)
    on_ranks(2, intrude, env=env, hosts="ab")
    result = horovodrun("--min-np", 1, "true", env=env)
    assert (result.returncode, "another job is committing to" in result.stderr) == (1, True)
    on_ranks(1, as_new_job, lambda: None, env=env)
    assert not Path("commits/commits.lock").exists()


def test_hosts_that_share_a_folder_leave_it_to_the_lowest_rank(on_ranks, tmp_path):
    @hvd.elastic.run
    def note_rank(state):
        found, state.rank = state.rank, hvd.rank()
        with mock.patch("os.fsync", wraps=os.fsync) as fsync:
            state.commit()
        return found, fsync.called

    def job():
        return as_new_job(note_rank, ObjectState(rank=None))

    for found in (None, 0):
        results = on_ranks(3, job, env={"HVD_COMMIT_DIR": tmp_path}, hosts="abc")
        assert results == [(found, True), (found, False), (found, False)]
