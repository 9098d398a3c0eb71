"""Elastic jobs run on loopback addresses, each of which passes for a host.

To use real hosts instead, name three in ELASTIC_TEST_HOSTS. They must be disposable containers or
namespaces on this machine, whose processes we can see and whose eth0 we may take down.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hvd.launch import _runner
from tests.harness.launcher import fake_ssh, horovodrun, plain_environment

__all__ = ["fake_ssh", "horovodrun", "plain_environment"]

REAL_HOSTS = [name for name in os.environ.get("ELASTIC_TEST_HOSTS", "").split(",") if name]


class Cluster:
    """Three hosts, a discovery script that lists some of them, and one job on them."""

    def __init__(self, horovodrun, fake_ssh):
        self.hosts = REAL_HOSTS or ["127.0.0.2", "127.0.0.3", "127.0.0.4"]
        self.horovodrun = horovodrun
        self.process = None
        self._ssh = shutil.which("ssh")
        self._cut = []
        self._events, self._bytes_read = [], 0
        here = Path.cwd()
        self.memory = Path("/var/tmp") if REAL_HOSTS else here / "memory"
        self.memory.mkdir(exist_ok=True)
        enter = f'{self._ssh} "$host" "$@"' if REAL_HOSTS else 'sh -c "$*"'
        fake_ssh(
            f'[ -e "{here}/down.$host" ] && echo "ssh: no route to $host" >&2 && exit 255\n'
            f"TEST_HOST=$host exec {enter}"
        )
        Path("find hosts").write_text(f'#!/bin/sh\ncat "{here}/hosts"\n')
        Path("find hosts").chmod(0o755)

    def offer(self, *hosts):
        """Make the discovery script print `hosts`."""
        Path("hosts.new").write_text("".join(f"{host}\n" for host in hosts))
        Path("hosts.new").replace("hosts")

    def start(self, flags, script, *arguments, env=None):
        """Run one of the scripts beside this file."""
        command = [sys.executable, Path(__file__).with_name(script), *arguments]
        if "--mpi" in flags and not REAL_HOSTS and not _runner.is_mpich():
            pytest.skip("only MPICH's launcher works with a loopback address as a host")
        flags = [*flags.split(), "--host-discovery-script", "find hosts"]
        env = {"HVD_SHM_DIR": str(self.memory)} | (env or {})
        with open("errors", "a") as errors:  # a long job would fill a pipe
            self.process = self.horovodrun.start(*flags, *command, env=env, errors=errors)

    def finish(self):
        """Let the script end. Returns horovodrun's status and its standard error."""
        Path("finish").touch()
        return self.horovodrun.finish(self.process).returncode, Path("errors").read_text()

    def events(self):
        """What the script has logged."""
        with open("events", "a+") as file:
            file.seek(self._bytes_read)
            whole, newline, _ = file.read().rpartition("\n")
        self._bytes_read += len(whole + newline)
        self._events += map(json.loads, whole.splitlines())
        return self._events

    def await_event(self, **fields):
        """Wait until the script next logs an event with these fields."""
        seen = len(self.events())
        self._await(lambda: any(fields.items() <= e.items() for e in self.events()[seen:]), fields)

    def await_message(self, text, beyond=0):
        """Wait until horovodrun has said `text` more than `beyond` times. Returns how often."""
        self._await(lambda: Path("errors").read_text().count(text) > beyond, text)
        return Path("errors").read_text().count(text)

    def signal(self, number, *settings, only=None):
        found = self.horovodrun.processes(*settings)
        for pid in found.keys() & {only} if only else found:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def lose(self, host):
        """Switch a host off: its processes and its memory are gone."""
        Path(f"down.{host}").touch()
        self.signal(signal.SIGSTOP, f"TEST_HOST={host}")  # or some would outlive the others
        self.signal(signal.SIGKILL, f"TEST_HOST={host}")
        if REAL_HOSTS:
            self._on(host, "rm -rf /var/tmp/hvd-commits-*")

    def cut_off(self, host):
        """Make a host fall silent, with its connections left open."""
        Path(f"down.{host}").touch()
        if REAL_HOSTS:
            self._cut.append(host)
            self._on(host, "ip link set eth0 down")
        else:
            self.signal(signal.SIGSTOP, f"TEST_HOST={host}")

    def bring_back(self, host):
        """After `lose` or `cut_off`."""
        if host in self._cut:
            self._on(host, "ip link set eth0 up")
        self.signal(signal.SIGCONT, f"TEST_HOST={host}")
        Path(f"down.{host}").unlink()

    def spare_copies(self, host):
        command = f"find '{self.memory}' -path '*/hvd-commits-*/*.commit'"
        return self._on(host, command).splitlines()

    def close(self):
        for host in self._cut:
            self._on(host, "ip link set eth0 up")
        if Path("errors").exists():
            sys.stderr.write(Path("errors").read_text())

    def _await(self, condition, what):
        deadline = time.monotonic() + 180
        while not condition():
            assert self.process.poll() is None, f"the job ended before {what}"
            assert time.monotonic() < deadline, f"there was no {what}"
            time.sleep(0.05)

    def _on(self, host, command):
        shell = [self._ssh, host] if REAL_HOSTS else ["sh", "-c"]
        return subprocess.check_output([*shell, command], text=True, timeout=60)


@pytest.fixture
def cluster(horovodrun, fake_ssh):
    hosts = Cluster(horovodrun, fake_ssh)
    yield hosts
    hosts.close()
