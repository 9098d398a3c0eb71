"""Kill a saving job at random moments, and change random bytes of its save, for each format.

A load must give the old state or the new one. After a changed byte it may also raise one of hvd's
errors. Usage: kills.py mpi|gloo [ROUNDS [FORMAT...]]

The ranks are forks of this process: importing torch in each of a thousand jobs would take an hour.
"""

import collections
import contextlib
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE

import numpy as np
import torch
import torch._dynamo  # which a first optimizer would import in every fork

import horovod.torch as hvd
from hvd import parallel, train
from hvd.launch._mpi import installation

ROWS = 20_000
MPI = installation.find(sys.executable)
PLACEHOLDER = 'env -0 >"$0/$$"; echo $$; exec sleep 600'


def checkpoints(folder, report, saves):
    split = parallel.ColumnParallelLinear((4, ROWS), hvd.size())
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), split)
    step = 0
    if (folder / "checkpoint.json").exists():
        step = train.load_checkpoint(folder, model)
        assert all((weight == step).all() for weight in model.parameters()), "a blend"
    report(step)
    for _ in range(saves):
        step += 1
        for weight in model.parameters():
            weight.data.fill_(step)
        train.save_checkpoint(folder, model, state=step)
        report(step)


def tables(folder, report, saves):
    model = parallel.ShardedEmbeddingTables([parallel.Table("t", ROWS, 4, parallel.SGD(0.1))])
    rows, step = model.shards[0].weight.data, 0
    if (folder / "tables.json").exists():
        model.load(folder)
        step = hvd.broadcast_object(int(rows[0, 0]))
        assert (rows == step).all(), "a blend"
    report(step)
    for _ in range(saves):
        step += 1
        rows.fill_(step)
        model.save(folder)
        report(step)


def commits(folder, report, saves):
    @hvd.elastic.run
    def count(state):
        assert (state.values == state.step).all(), "a blend"
        report(state.step)
        for _ in range(saves):
            state.step += 1
            state.values += 1
            state.commit()
            report(state.step)
        os._exit(0)  # as a job that has not finished

    count(hvd.elastic.ObjectState(step=0, values=np.zeros(2 * ROWS)))


def fork_rank(place, job, folder, saves, pipe):
    """The rank writes a line for the step that it loads and for each that it saves, or an error."""
    if pid := os.fork():
        return pid
    try:
        os.environ.update(place, HVD_COMMIT_DIR=str(folder))
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        hvd.init()
        job(folder, lambda step: hvd.rank() or os.write(pipe, b"%d\n" % step), saves)
    except hvd.HorovodInternalError:
        pass  # its peer was killed
    except BaseException as error:
        os.write(pipe, f"{error!r}\n".encode())
    finally:
        os._exit(0)


@contextlib.contextmanager
def under_mpi(size, scratch):
    """Yields each rank's variables: those of a placeholder that mpiexec has started."""
    by_port = [] if MPI.library.family is installation.Family.OPEN_MPI else ["-pmi-port"]
    command = [MPI.launcher, *by_port, "-n", str(size), "sh", "-c", PLACEHOLDER, scratch]
    with subprocess.Popen(command, stdout=PIPE, stderr=DEVNULL, text=True) as launcher:
        texts = [(scratch / launcher.stdout.readline().strip()).read_text() for _ in range(size)]
        try:
            yield [dict(entry.split("=", 1) for entry in text.split("\0")[:-1]) for text in texts]
        finally:
            launcher.terminate()


@contextlib.contextmanager
def over_tcp(size, scratch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    yield [job | {"RANK": str(rank), "WORLD_SIZE": str(size)} for rank in range(size)]


@contextlib.contextmanager
def started(placed, job, size, folder, *, saves):
    """Yields the ranks' process ids and their lines, and ends the job."""
    with placed(size, folder.parent) as places:
        source, pipe = os.pipe()
        ranks = [fork_rank(place, job, folder, saves, pipe) for place in places]
        os.close(pipe)
        signal.alarm(120)
        with open(source) as lines:
            try:
                yield ranks, lines
            finally:
                for pid in ranks:
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)


def kill_repeatedly(start_job, folder, rounds, rng):
    outcomes, saved = collections.Counter(), 0
    for _ in range(rounds + 1):  # each job loads what the last one left
        with start_job(2, folder, saves=sys.maxsize) as (ranks, lines):
            loaded = next(lines)
            assert loaded in (f"{saved}\n", f"{saved + 1}\n"), f"after {saved} came {loaded}"
            if saved:
                outcomes["old" if int(loaded) == saved else "new"] += 1
            start, first = time.monotonic(), next(lines)
            time.sleep(rng.uniform(0, 2) * (time.monotonic() - start))
            for pid in rng.sample(ranks, 2):  # the second may get on alone for a while
                os.kill(pid, signal.SIGKILL)
                time.sleep(rng.uniform(0, 0.005))
            saved = int([first, *lines][-1])
    return outcomes


def damage_repeatedly(start_job, folder, rounds, rng):
    with start_job(2, folder, saves=1) as (_, lines):  # which clears away the unfinished one
        outcomes, (_, saved) = collections.Counter(), lines
    for _ in range(rounds):
        copy = Path(shutil.copytree(folder, folder.with_name("copy")))
        file = rng.choice([f for f in sorted(copy.rglob("*")) if f.is_file() and f.stat().st_size])
        data = bytearray(file.read_bytes())
        at = rng.randrange(min(len(data), rng.choice([32, 1024, len(data)])))  # headers most
        data[at] ^= rng.randrange(1, 256)
        file.write_bytes(data)
        with start_job(1, copy, saves=0) as (_, lines):
            loaded = next(lines)
        is_clear = re.match(
            r"\w+Error\(.[\w.]+ on rank 0: .*(?i:restore|upgrade|check|remove) ", loaded
        )
        assert loaded == saved or is_clear, f"byte {at} of {file.name} gave {loaded}"
        outcomes["refused" if is_clear else "intact"] += 1
        shutil.rmtree(copy)
    return outcomes


def main(transport, rounds="200", *names):
    placed = {"mpi": under_mpi, "gloo": over_tcp}[transport]
    jobs = {job.__name__: job for job in (checkpoints, tables, commits)}
    for name in names or jobs:
        with tempfile.TemporaryDirectory() as scratch:
            trial = (
                partial(started, placed, jobs[name]),
                Path(scratch, "save"),
                int(rounds),
                random.Random(0),
            )
            print(name, "after kills:", dict(kill_repeatedly(*trial)), flush=True)
            print(name, "after changed bytes:", dict(damage_repeatedly(*trial)), flush=True)


main(*sys.argv[1:])
