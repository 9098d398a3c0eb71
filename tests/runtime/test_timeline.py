import json
from collections import defaultdict

import numpy as np
import pytest

import hvd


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
