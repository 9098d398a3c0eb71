import contextlib
import os
import signal
import socket
import subprocess
import sys
import textwrap

import pytest

from tests.harness import mpi


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Ranks:
    """Starts ranks as Kubeflow does: with torchrun's variables, no store and no supervision."""

    def __init__(self, folder, port):
        self._folder, self._port, self._started = folder, port, []

    def start(self, rank, size, source, env=None, within=()):
        place = {"RANK": rank, "WORLD_SIZE": size}
        place |= {"MASTER_ADDR": "localhost", "MASTER_PORT": self._port}
        process = subprocess.Popen(
            [*within, sys.executable, "-uc", textwrap.dedent(source)],
            env=mpi.environment(place | {"MPI4PY_LIBMPI": "/nonexistent"} | (env or {})),
            cwd=self._folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self._started.append(process)
        return process

    def start_all(self, hosts, source, env=None):
        """`hosts` has a letter for each rank."""
        return [
            self.start(rank, len(hosts), source, {"HVD_HOST": host} | (env or {}))
            for rank, host in enumerate(hosts)
        ]

    def finish(self, processes):
        """The status and the output of each, whose input now ends."""
        for process in processes:
            process.stdin.close()
            process.stdin = None
        outputs = [process.communicate(timeout=60)[0] for process in processes]
        sys.stderr.writelines(outputs)
        return [(each.returncode, text) for each, text in zip(processes, outputs, strict=True)]

    def __call__(self, hosts, source, env=None):
        return self.finish(self.start_all(hosts, source, env))

    def close(self):
        for process in self._started:
            with process, contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def ranks(tmp_path, port):
    with contextlib.closing(Ranks(tmp_path, port)) as starter:
        yield starter
