"""Fixtures for tests that go through horovodrun."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import pytest

from tests.harness import mpi

# The harness smooths the way for a bare mpiexec. horovodrun has to manage without.
_UNAIDED = ("OMPI_ALLOW_", "OMPI_MCA_rmaps", "PRTE_MCA_rmaps", "PYTHONUNBUFFERED")


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("HVD_", "HOROVOD_", "LSB_", *_UNAIDED)):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


class Horovodrun:
    """Runs horovodrun in the test's folder. Each process of its jobs carries a mark."""

    def __init__(self):
        self._mark = uuid.uuid4().hex
        self._started = []

    def start(
        self,
        *flags,
        script=None,
        env=None,
        stdin=subprocess.DEVNULL,
        errors=subprocess.PIPE,
        program=("-m", "hvd.launch"),
        preexec_fn=None,
    ):
        """With `script`, the command is Python running that source."""
        if script is not None:
            Path("script.py").write_text(textwrap.dedent(script))
            flags = (*flags, sys.executable, "script.py")
        plain = {k: v for k, v in mpi.environment().items() if not k.startswith(_UNAIDED)}
        process = subprocess.Popen(
            [sys.executable, *program, *map(str, flags)],
            env=plain | {"TEST_MARK": self._mark} | (env or {}),
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            errors="replace",
            preexec_fn=preexec_fn,
        )
        self._started.append(process)
        return process

    def finish(self, process, input=None):
        out, err = process.communicate(input, timeout=120)
        sys.stderr.write(out + (err or ""))
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def __call__(self, *flags, **options):
        return self.finish(self.start(*flags, **options))

    def leftovers(self):
        """The marked processes that still run, once the killed ones have had time to go."""
        deadline = time.monotonic() + 20
        while (found := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.05)
        return list(found.values())

    def processes(self, *settings):
        """The command lines, by id, of the marked processes that have each "NAME=value"."""
        wanted = {setting.encode() for setting in (f"TEST_MARK={self._mark}", *settings)}
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if wanted <= set((folder / "environ").read_bytes().split(b"\0")):
                    found[int(folder.name)] = (folder / "cmdline").read_bytes()
        return found

    def close(self):
        for process in self._started:
            mpi.end(process)


@pytest.fixture
def horovodrun():
    """`horovodrun(*flags)` returns a CompletedProcess. The test fails if a process is left."""
    runner = Horovodrun()
    yield runner
    runner.close()
    assert runner.leftovers() == []


@pytest.fixture
def fake_ssh(tmp_path, monkeypatch):
    """`fake_ssh(body)` puts an ssh on PATH, and returns the file in which it logs its arguments.

    By default it runs the command on this host, with as bare an environment as a login has. Hosts
    127.0.0.2 and 127.0.0.3 then pass for other machines.
    """

    def install(
        body='exec env -i HOME="$HOME" PATH=/usr/bin:/bin TEST_MARK="$TEST_MARK" sh -c "$*"',
    ):
        folder, log = tmp_path / "bin", tmp_path / "ssh.log"
        folder.mkdir()
        (folder / "ssh").write_text(
            f'#!/bin/sh\necho "$*" >>"{log}"\n'
            "while :; do case $1 in -[piol]) shift 2;; -*) shift;; *) break;; esac; done\n"
            f"host=$1; shift\n{body}\n"
        )
        (folder / "ssh").chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setenv("HYDRA_LAUNCHER_EXEC", str(folder / "ssh"))
        return log

    return install
