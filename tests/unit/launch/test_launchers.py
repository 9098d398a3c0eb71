"""The table of launchers' variables."""

import os

import pytest

from hvd._common import launchers
from hvd.launch._rank import place


@pytest.mark.parametrize(
    "variable", ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "HOROVOD_SIZE"]
)
def test_only_several_ranks_are_an_announced_job(variable, monkeypatch):
    for size, expected in [("3", (variable, 3)), ("1", None), ("", None), ("many", None)]:
        monkeypatch.setattr(os, "environ", {variable: size, "SLURM_NTASKS": "8"})
        assert launchers.announced_job() == expected


@pytest.mark.parametrize("rank", ["PMI_RANK", "PMI_ID"])
def test_hydras_variables_become_open_mpis(rank, monkeypatch):
    monkeypatch.setattr(os, "environ", {rank: "3", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"})
    facts = {"RANK": "3", "SIZE": "4", "LOCAL_RANK": "1", "LOCAL_SIZE": "2", "NODE_RANK": "1"}
    assert place.variables(4, ()) == {f"OMPI_COMM_WORLD_{k}": v for k, v in facts.items()}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"OMPI_COMM_WORLD_SIZE": "1", "SLURM_STEP_NUM_TASKS": "2"}, None),
        ({"WORLD_SIZE": "8"}, None),
        ({"RANK": "0", "WORLD_SIZE": "8", "PMI_SIZE": "1"}, None),
        ({"RANK": "0", "WORLD_SIZE": "8", "SLURM_STEP_NUM_TASKS": "1"}, ("WORLD_SIZE", 8)),
        (
            {"RANK": "0", "WORLD_SIZE": "8", "PMI_SIZE": "1", "TORCHELASTIC_RUN_ID": "a"},
            ("WORLD_SIZE", 8),
        ),
    ],
)
def test_only_the_innermost_launcher_counts(env, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", env)
    assert launchers.announced_job() == expected
