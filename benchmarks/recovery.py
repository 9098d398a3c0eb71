"""Seconds from a killed rank to the next training step: in place, and by a restart under MPI.

Usage: python recovery.py HOST,HOST,HOST [KILLS]. The hosts must share a clock and this folder.

The last rank is killed once the job is whole, and its host returns a second later. For recovery in
place, it also prints what rank 0 holds after the first kill and after the last.
"""

import gc
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def holdings() -> dict[str, int]:
    gc.collect()
    maps = Path("/proc/self/maps").read_text().splitlines()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "shared mappings": sum(line.split()[1].endswith("s") for line in maps),
        "KiB": pages * os.sysconf("SC_PAGE_SIZE") >> 10,
    }


def work(folder: Path, size: int, kills: int) -> None:
    import torch

    import horovod.torch as hvd

    def log(**fields: object) -> None:
        with open(folder / "log", "a") as file:
            file.write(json.dumps({"time": time.time(), **fields}) + "\n")

    def step() -> None:
        optimizer.zero_grad()
        model(torch.ones(64)).sum().backward()
        optimizer.step()

    @hvd.elastic.run
    def train(state: hvd.elastic.TorchState) -> None:
        step()
        if hvd.rank() == 0:
            log(event="step")
        while hvd.size() < size:
            time.sleep(0.05)
            state.check_host_updates()
        for _ in range(3):
            step()
        if hvd.rank() == 0 and state.kills in (1, kills):
            log(event="holdings", holdings=holdings())
        if state.kills < kills:
            state.kills += 1
            state.commit()
            hvd.barrier()
            if hvd.rank() == size - 1:
                log(event="kill")
                os.kill(os.getpid(), signal.SIGKILL)
            step()

    hvd.init()
    torch.set_num_threads(1)
    model = torch.nn.Linear(64, 64)
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()))
    train(hvd.elastic.TorchState(model, optimizer, kills=0))


def measure(name: str, flags: list[str], hosts: list[str], kills: int) -> None:
    size = str(len(hosts))
    with tempfile.TemporaryDirectory(dir=".") as folder:
        launch = [sys.executable, "-m", "hvd.launch", *flags, "-np", size, "--min-np", "1"]
        launch += ["-H", ",".join(f"{host}:1" for host in hosts)]
        launch += ["--blacklist-cooldown-range", "1", "1"]
        script = [sys.executable, os.path.abspath(__file__), "--rank", folder, size, str(kills)]
        job = subprocess.run([*launch, *script], capture_output=True, text=True, check=False)
        if job.returncode:
            sys.exit(job.stderr)
        events = list(map(json.loads, Path(folder, "log").read_text().splitlines()))
    steps = [event["time"] for event in events if event["event"] == "step"]
    deaths = [event["time"] for event in events if event["event"] == "kill"]
    seconds = [min(at for at in steps if at > death) - death for death in deaths]
    median, most = statistics.median(seconds), max(seconds)
    print(f"{name}: median {median:.2f} s, most {most:.2f} s, of {len(seconds)} kills")
    for event in events:
        if event["event"] == "holdings" and not flags:
            print("  rank 0 holds", event["holdings"])


if __name__ == "__main__":
    if sys.argv[1] == "--rank":
        work(Path(sys.argv[2]), *map(int, sys.argv[3:]))
    else:
        listed, count = sys.argv[1].split(","), int(sys.argv[2]) if sys.argv[2:] else 5
        measure("in place", [], listed, count)
        measure("restart, under --mpi", ["--mpi"], listed, min(count, 5))
