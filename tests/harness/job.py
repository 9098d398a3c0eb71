"""A running MPI job that executes one test's function after another."""

import pickle
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, wait
from pathlib import Path

import cloudpickle

from tests.harness import mpi


class Job:
    def __init__(self, size):
        self._folder = tempfile.TemporaryDirectory(prefix="hvd-job-")
        self._log = Path(self._folder.name, "log")
        self._workers = []
        address = str(Path(self._folder.name, "socket"))
        with socket.socket(socket.AF_UNIX) as server, self._log.open("ab") as log:
            server.bind(address)
            server.listen(size)
            server.settimeout(120)
            self._process = subprocess.Popen(
                [*mpi.python_on(size), "-u", "-m", "tests.harness.worker", address],
                env=mpi.environment({"MPIEXEC_TIMEOUT": 3600}),  # each call has a limit of its own
                cwd=mpi.ROOT,  # and not the folder of whichever test comes first
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            try:
                workers = [Connection(server.accept()[0].detach()) for _ in range(size)]
                self._workers = sorted(workers, key=Connection.recv)  # each sends its rank
            except BaseException:
                self.kill()
                raise

    def call(self, function, args, envs, timeout):
        """Each rank's result. After an exception, the job is of no further use."""
        module = sys.modules.get(function.__module__)
        if module is not None and "test_" in module.__name__:
            cloudpickle.register_pickle_by_value(module)
        task = cloudpickle.dumps((function, args))
        for worker, env in zip(self._workers, envs, strict=True):
            worker.send((envs, env, task))
        results = {}
        deadline = time.monotonic() + timeout
        while waiting := [w for w in self._workers if w not in results]:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            late = [self._workers.index(worker) for worker in waiting]
            assert ready, f"ranks {late} did not finish within {timeout} s"
            for worker in ready:
                failure, result = pickle.loads(worker.recv_bytes())
                assert not failure, f"rank {self._workers.index(worker)} failed:\n{failure}"
                results[worker] = result
        self._show_output()
        return [results[worker] for worker in self._workers]

    def close(self):
        """Let the ranks exit, and check that they do so cleanly."""
        for worker in self._workers:
            worker.close()
        try:
            assert self._process.wait(60) == 0, self._log.read_text(errors="replace")
        finally:
            self.kill()

    def kill(self):
        mpi.end(self._process)
        self._show_output()
        self._folder.cleanup()

    def _show_output(self):
        sys.stderr.write(self._log.read_text(errors="replace"))
        self._log.write_text("")


def close_all(jobs):
    """Side by side, since a rank that has loaded a framework is slow to exit."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(Job.close, jobs))
