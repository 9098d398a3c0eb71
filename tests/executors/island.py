"""A process with a network and process ids of its own, which runs the tests' functions in turn.

Ray and Spark open ports and look for clouds. Here they have only loopback, and end with it.
"""

import contextlib
import fcntl
import os
import pickle
import socket
import struct
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle
import psutil
import pytest

from tests.harness import mpi

_UNSHARE = [
    *("setpriv", "--pdeathsig", "KILL"),  # a killed pytest takes the cluster along
    *("unshare", "--map-root-user", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"),
]
_REAPER = ["sh", "-c", '"$@"; exit', "sh"]  # the first process inherits the orphans
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1

# As if another launcher had started the cluster's daemons.
OUTER_JOB = {
    "TORCHELASTIC_RUN_ID": "outer",
    "RANK": "7",
    "WORLD_SIZE": "9",
    "MASTER_ADDR": "localhost",
    "MASTER_PORT": "1",
    "OMPI_COMM_WORLD_RANK": "7",
    "HOROVOD_RANK": "7",
    "HVD_WORKER": "7",
}


class Island:
    def __init__(self, env):
        try:
            subprocess.run([*_UNSHARE, "true"], check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"unshare cannot make namespaces here: {getattr(error, 'stderr', error)}")
        self._folder = tempfile.TemporaryDirectory(prefix="hvd")  # short, for Ray's sockets
        self._log = Path(self._folder.name, "log")
        ours, theirs = socket.socketpair()
        with theirs, self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [*_UNSHARE, *_REAPER, sys.executable, "-u", "-m", __name__, str(theirs.fileno())],
                env=mpi.environment(OUTER_JOB | {"TMPDIR": self._folder.name} | env),
                cwd=self._folder.name,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
            )
        self._connection = Connection(ours.detach())

    def __call__(self, function, *args, timeout=180):
        """What `function` returns there."""
        cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
        self._connection.send_bytes(cloudpickle.dumps((function, args)))
        if not (is_done := self._connection.poll(timeout)):
            self._process.kill()
        sys.stderr.write(self._log.read_text(errors="replace"))
        os.truncate(self._log, 0)
        assert is_done, f"it ran for over {timeout} s"
        failure, result = self._connection.recv()
        if failure:
            pytest.fail(failure, pytrace=False)
        return result

    def close(self):
        self._connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()


def eventually(is_true):
    deadline = time.monotonic() + 60
    while not is_true() and time.monotonic() < deadline:
        time.sleep(0.05)
    return is_true()


def have_ended(pids):
    return eventually(lambda: not any(map(psutil.pid_exists, pids)))


def listening_addresses():
    """Those of this process's TCP ports."""
    ports = psutil.Process().net_connections("tcp")
    return {port.laddr for port in ports if port.status == psutil.CONN_LISTEN}


def _serve(connection):
    socket.sethostname("localhost")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    with contextlib.suppress(EOFError):
        while task := connection.recv_bytes():
            try:
                function, args = pickle.loads(task)
                connection.send((None, function(*args)))
            except BaseException:
                connection.send((traceback.format_exc(), None))
    os._exit(0)  # and the kernel ends the cluster


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    _serve(Connection(int(sys.argv[1])))
