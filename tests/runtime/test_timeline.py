import json
import shutil
import subprocess
import time
from collections import defaultdict

import numpy as np
import pytest

import hvd

LATE = 0.2
ALL_RANKS = {"HOROVOD_TIMELINE": "trace.json", "HVD_TIMELINE_ALL_RANKS": 1}
RANK_VARIABLES = ("HOROVOD_RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK")


def spans(path):
    """Each tensor's events: the names of those that begin, and "E" for those that end."""
    events = json.loads(path.read_text())
    assert "start_time_since_epoch_in_micros" in events[0]["args"]
    names = {e["pid"]: e["args"]["name"] for e in events[2:] if e.get("name") == "process_name"}
    by_tensor = defaultdict(list)
    for event in events:
        if event["ph"] in "BE":
            by_tensor[names[event["pid"]]].append(event.get("name", "E"))
    return by_tensor


def test_the_timeline_loads_while_the_job_runs(on_ranks, tmp_path):
    path, awkward = tmp_path / "trace.json", 'a"}]\\\n\x00é'

    def body():
        hvd.start_timeline(path, mark_cycles=True)
        assert hvd.rank() or spans(path) == {}
        hvd.allreduce(np.ones((3, 4), np.float32), name=awkward)
        hvd.start_timeline(path, mark_cycles=True)
        hvd.broadcast(1, 0, name="b")
        hvd.allgather(np.ones(hvd.rank()), name="g")
        seen = None if hvd.rank() else spans(path)
        hvd.stop_timeline()
        hvd.allreduce(1, name="unrecorded")
        return seen

    seen = on_ranks(2, body)[0]
    assert seen == spans(path)
    assert seen == {
        f"allreduce.{awkward}": [
            "NEGOTIATE_ALLREDUCE",
            "E",
            "ALLREDUCE",
            "MPI_ALLREDUCE",
            "E",
            "E",
        ],
        "broadcast.b": ["NEGOTIATE_BROADCAST", "E", "BROADCAST", "MPI_BCAST", "E", "E"],
        "allgather.g": ["NEGOTIATE_ALLGATHER", "E", "ALLGATHER", "MPI_ALLGATHER", "E", "E"],
    }
    events = json.loads(path.read_text())
    assert {"dtype": "float32", "shape": "[3, 4]"} in [event.get("args") for event in events]
    assert sum(event.get("name") == "CYCLE_START" for event in events) == 3
    assert [event["name"] for event in events if event["ph"] == "X"] == ["0", "1"] * 3


def test_a_killed_job_leaves_a_loadable_timeline(launch, tmp_path):
    source = """
        import os, hvd
        hvd.init()
        for _ in range(10):
            hvd.allreduce(1.0, name="x")
        if hvd.rank() == 0:
            hvd.allreduce_async(1.0, name="never")
            os.kill(os.getpid(), 9)
        """
    launch(2, source, env={"HOROVOD_TIMELINE": "trace.json"})
    seen = spans(tmp_path / "trace.json")
    assert seen["allreduce.x"].count("ALLREDUCE") == 10
    assert seen["allreduce.never"] == ["NEGOTIATE_ALLREDUCE"]


def test_a_path_that_cannot_be_written(on_ranks, tmp_path):
    def body():
        with pytest.raises(FileNotFoundError, match=r"start_timeline on rank 0: .*missing"):
            hvd.start_timeline(tmp_path / "missing" / "trace.json")

    on_ranks(1, body)


@pytest.mark.parametrize("all_ranks", [0, 1])
def test_a_variable_that_names_no_folder_ends_no_job(launch, all_ranks):
    env = {"HOROVOD_TIMELINE": "absent/trace.json", "HVD_TIMELINE_ALL_RANKS": all_ranks}
    result = launch(
        2, "import hvd; hvd.init(); print(hvd.allreduce(1, op=hvd.Sum), end='')", env=env
    )
    assert (result.returncode, result.stdout) == (0, "22")
    assert result.stderr.count("no timeline is written: HOROVOD_TIMELINE='absent/trace.json'") == 1


def take_turns_at_being_late(length=10):
    for late in range(hvd.size()):
        hvd.barrier()
        time.sleep(LATE * (hvd.rank() == late))
        hvd.allreduce(np.ones(length, np.float32), name=f"late{late}")


@pytest.mark.parametrize(("hosts", "length"), [(None, 10), ("aba", 100_000)])
def test_each_rank_has_its_tick_where_it_arrived(on_ranks, tmp_path, hosts, length):
    def body():
        if hvd.rank() == 0:
            hvd.start_timeline(tmp_path / "trace.json")
        take_turns_at_being_late(length)
        hvd.stop_timeline()

    on_ranks(3, body, hosts=hosts)
    events = json.loads((tmp_path / "trace.json").read_text())
    rows = {event.get("args", {}).get("name"): event["pid"] for event in events}
    for late in range(3):
        row = [event for event in events if event["pid"] == rows[f"allreduce.late{late}"]]
        ticks = {int(event["name"]): event["ts"] for event in row if event["ph"] == "X"}
        begin, end = [event["ts"] for event in row if event["ph"] in "BE"][:2]
        assert begin == min(ticks.values()) and max(ticks.values()) <= end
        assert ticks.pop(late) - max(ticks.values()) > LATE * 1e6 / 2
        assert len(ticks) == 2


def test_time_never_falls_within_a_row(on_ranks, tmp_path):
    def body():
        hvd.start_timeline(tmp_path / "trace.json")
        for step in range(300):
            hvd.allreduce(np.ones(10 if step % 2 else 50_000, np.float32), name="gradient")
        hvd.stop_timeline()

    on_ranks(2, body)
    events = json.loads((tmp_path / "trace.json").read_text())
    times = [event["ts"] for event in events if event["ph"] in "BE"]
    assert len(times) == 6 * 300
    assert times == sorted(times)


def test_a_rank_that_has_joined_has_no_tick(on_ranks, tmp_path):
    def body():
        hvd.start_timeline(tmp_path / "trace.json")
        if hvd.rank() != 1:
            hvd.allreduce(1.0)
        hvd.join()
        hvd.stop_timeline()

    on_ranks(3, body)
    events = json.loads((tmp_path / "trace.json").read_text())
    assert [event["name"] for event in events if event["ph"] == "X"] == list("02012")


def requests_by_rank(path):
    """Of the timeline of all ranks. No two spans of a lane may overlap in part."""
    events = json.loads(path.read_text())
    lanes, requests = defaultdict(list), defaultdict(dict)
    for event in events:
        if event["ph"] == "X":
            lanes[event["pid"], event["tid"]].append((event["ts"], -event["dur"]))
        if event["ph"] == "X" and "args" in event:
            requests[event["pid"] - 1][event["name"]] = event
    for lane in lanes.values():
        ends = []
        for begin, negative in sorted(lane):
            ends = [end for end in ends if end > begin]
            assert all(begin - negative <= end for end in ends)
            ends.append(begin - negative)
    return requests


def check_turns(path, size):
    requests = requests_by_rank(path)
    marks = [e for e in json.loads(path.read_text()) if e.get("name") == "last to arrive"]
    for late in range(size):
        spans = [requests[rank][f"allreduce.late{late}"] for rank in range(size)]
        assert [span["args"]["last_rank"] for span in spans] == [late] * size
        assert (late + 1, spans[late]["ts"]) in [(mark["pid"], mark["ts"]) for mark in marks]
        assert max(spans, key=lambda span: span["ts"]) is spans[late]
        ends = [span["ts"] + span["dur"] for span in spans]
        assert max(ends) - min(ends) < LATE * 1e6


def test_the_timeline_of_all_ranks(on_ranks, tmp_path):
    path, long_name = tmp_path / "trace.json", "\n" * 16000

    def body():
        others = hvd.add_process_set([1, 2])
        hvd.start_timeline(path, all_ranks=True)
        take_turns_at_being_late()
        for handle in [hvd.allreduce_async(1.0, name=f"many{i}") for i in range(500)]:
            hvd.synchronize(handle)
        if others.included():
            hvd.allreduce(1.0, name=long_name, process_set=others)
        hvd.stop_timeline()
        return requests_by_rank(path) if hvd.rank() == 0 else None

    requests = on_ranks(3, body, hosts="aab")[0]
    check_turns(path, 3)
    assert [sum("many" in name for name in requests[rank]) for rank in range(3)] == [500] * 3
    assert [f"allreduce.{long_name}" in requests[rank] for rank in range(3)] == [False, True, True]
    assert '"rank 2 on b"' in path.read_text()


def test_a_bad_path_for_all_ranks_fails_on_all(on_ranks, tmp_path):
    def body():
        with pytest.raises(FileNotFoundError, match=r"start_timeline on rank 0: .*missing"):
            hvd.start_timeline(tmp_path / "missing" / "trace.json", all_ranks=True)
        hvd.stop_timeline()

    on_ranks(2, body)


def test_clocks_that_differ_are_aligned_and_fool_no_report(launch, tmp_path):
    unshare = ["unshare", "--map-root-user", "--time", "--monotonic"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "1", "true"]).returncode:
        pytest.skip("needs time namespaces")
    source = f"""
        import os, sys, time
        if len(sys.argv) == 1:
            rank = next(os.environ[v] for v in {RANK_VARIABLES} if v in os.environ)
            os.environ["HVD_HOST"] = rank
            lead = str([500, 0, 9000][int(rank)])
            os.execvp("unshare", [*{unshare}, lead, "--fork", sys.executable, sys.argv[0], "go"])
        import hvd
        from tests.runtime.test_timeline import take_turns_at_being_late
        hvd.init()
        clocks = hvd.allgather_object(time.monotonic())
        assert clocks[2] - clocks[1] > 8000
        take_turns_at_being_late()
        hvd.report(reset=True)
        for _ in range(4):
            time.sleep(0.1 * (hvd.rank() == 1))
            hvd.barrier()
        assert hvd.report().stragglers == [1]
        hvd.allreduce(1.0, name="last")
        """
    result = launch(3, source, env=ALL_RANKS)
    assert result.returncode == 0
    check_turns(tmp_path / "trace.json", 3)
    assert all(
        "allreduce.last" in own for own in requests_by_rank(tmp_path / "trace.json").values()
    )


def test_what_led_up_to_a_stall_is_in_the_file(launch, tmp_path):
    source = """
        import os, threading, time, hvd
        def kill_once_written():
            while open("trace.json").read().count("allreduce.step") < 2:
                time.sleep(0.05)
            os.kill(os.getpid(), 9)
        hvd.init()
        hvd.allreduce(1.0, name="step")
        if hvd.rank() == 0:
            threading.Thread(target=kill_once_written).start()
        hvd.allreduce(1.0, name=str(hvd.rank()))
        """
    launch(2, source, env=ALL_RANKS, timeout=50)
    requests = requests_by_rank(tmp_path / "trace.json")
    assert all("allreduce.step" in requests[rank] for rank in range(2))


def test_the_variable_for_all_ranks_makes_no_call_of_the_script_collective(launch):
    source = "import hvd; hvd.init(); hvd.rank() or hvd.stop_timeline(); hvd.barrier()"
    assert launch(2, source, env=ALL_RANKS, timeout=50).returncode == 0
