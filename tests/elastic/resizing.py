"""Jobs on this host whose scripts choose their own size and faults, and so need no timing."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import hvd


def run_job(horovodrun, slots, *command, script=None, flags=(), env=None):
    """Returns what the ranks have logged, and horovodrun's standard error."""
    offer(slots)
    result = horovodrun(
        *("-np", slots, "--min-np", 1, "--host-discovery-script", "cat hosts", *flags),
        *("--blacklist-cooldown-range", 1, 1),
        *((sys.executable, Path(__file__).with_name(command[0]), *command[1:]) if command else ()),
        script=script,
        env={"PYTHONPATH": str(Path(__file__).parent)} | (env or {}),
    )
    assert result.returncode == 0
    assert "Traceback" not in result.stderr
    return list(map(json.loads, Path("events").read_text().splitlines())), result.stderr


def of_kind(events, kind, **fields):
    return [e for e in events if e["event"] == kind and fields.items() <= e.items()]


def offer(slots):
    Path("hosts.new").write_text(f"localhost:{slots}\n")
    Path("hosts.new").replace("hosts")


def resize(state, size):
    """Returns once the job has this size, which takes an interrupt if it has another."""
    if hvd.size() != size and hvd.rank() == 0:
        offer(size)
    while hvd.size() != size:
        state.check_host_updates()
        time.sleep(0.05)


def die_once(name, rank):
    """Kill `rank`, and take its slot away."""
    if hvd.rank() == rank and not os.path.exists(name):
        Path(name).touch()
        offer(hvd.size() - 1)
        os.kill(os.getpid(), signal.SIGKILL)
