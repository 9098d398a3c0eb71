"""`make gpu-check`, as far as it goes without a build."""

import sys

import psutil
import pytest

from tests.gpu import limit
from tests.harness import mpi

pytestmark = pytest.mark.own_job


def test_an_unknown_step_is_refused_with_the_list():
    result = mpi.run([mpi.ROOT / "tests/gpu/check.sh"], {"STEPS": "torch,troch"})
    assert result.returncode == 2
    assert "no step 'troch'. STEPS takes: versions mpi " in result.stderr


def test_a_step_that_times_out_leaves_no_orphan():
    # As a rank may: in a session of its own, deaf to Ctrl-C, and outliving its launcher.
    step = "trap '' INT; (setsid sleep 60 >/dev/null 2>&1 & echo $!); trap - INT; exec sleep 60"
    command = [sys.executable, "-m", "tests.gpu.limit", "1", "bash", "-c", step]
    result = mpi.run(command, timeout=30)
    assert result.returncode == limit.TIMED_OUT
    assert not psutil.pid_exists(int(result.stdout))
