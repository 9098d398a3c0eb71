"""Jobs under a real Slurm. `make matrix` runs these on the cluster of slurm.sh, for each MPI."""

import re
import sys
from pathlib import Path

import pytest

from hvd.launch._mpi import installation
from tests.harness import mpi

IS_MPICH = installation.find_library(sys.executable).family is installation.Family.MPICH
UNAIDED = ("env", "-u", "PRTE_MCA_rmaps_default_mapping_policy")  # which the harness sets
SCRIPT = """
import os, socket, sys
if os.environ.get("FAILS") == os.environ["SLURM_PROCID"]:
    sys.exit("before init")
import numpy as np, hvd
hvd.init()
total = hvd.allreduce(np.ones(1 << 18), op=hvd.Sum)
print(f"{socket.gethostname()} has {total.mean():.0f}\\n", end="")
"""


@pytest.fixture
def sbatch(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)

    def submit(*arguments, **env):
        command = [*UNAIDED, "sbatch", "--wait", "--output=log", *arguments]
        status = mpi.run(command, env, timeout=180, cwd=tmp_path).returncode
        return status, (tmp_path / "log").read_text()

    return submit


@pytest.fixture
def manuals_script(tmp_path):
    manual = (mpi.ROOT / "docs" / "launching.md").read_text()
    script = re.search(r"#!/bin/bash\n#SBATCH.*?(?=```)", manual, re.DOTALL)[0]
    Path(tmp_path, "job.sh").write_text(script.replace("=pmix", "=pmi2") if IS_MPICH else script)
    return "job.sh"


def sums(outcome):
    status, log = outcome
    assert status == 0, log
    return sorted(re.findall(r"node\d has \d+", log))


def test_the_manuals_script_spans_two_nodes(sbatch, manuals_script):
    assert sums(sbatch(manuals_script)) == ["node1 has 4"] * 2 + ["node2 has 4"] * 2


def test_it_ends_if_a_rank_fails_before_init(sbatch, manuals_script):
    status, log = sbatch(manuals_script, FAILS="3")
    assert status != 0
    assert "before init" in log


def test_the_wrong_interface_is_named(sbatch):
    wrong = "pmix" if IS_MPICH else "none"
    status, log = sbatch("-n2", f"--wrap=srun --mpi={wrong} python train.py")
    assert status != 0
    assert re.search(r"RuntimeError: init: .* Give srun .*--mpi=pmi2", log), log


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("horovodrun -np 2", ["node1 has 2"] * 2),
        ("horovodrun -np 2 -H node1:1,node2:1", ["node1 has 2", "node2 has 2"]),
        ("srun --mpi=pmix -N1 -n1 -c2 -w node2 horovodrun -np 2", ["node2 has 2"] * 2),
        ("srun -n2 horovodrun -np 1", ["node1 has 1", "node2 has 1"]),
    ],
    ids=["one-node", "two-nodes", "within-a-step", "sweep"],
)
def test_horovodrun_within_a_job(sbatch, command, expected):
    assert sums(sbatch("-N2", "--exclusive", f"--wrap={command} python train.py")) == expected
