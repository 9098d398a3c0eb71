"""Which of the commits in HVD_COMMIT_DIR a job resumes from."""

import os
from pathlib import Path

import pytest

from hvd.elastic._commits import encoding
from hvd.elastic._commits.folder import Folder
from tests.elastic.stored import as_documented, store

COUNT = """
    import os, sys
    import hvd
    os.environ["HVD_HOST"] = rank = os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK", "0"))
    os.environ["HVD_COMMIT_DIR"] = rank
    hvd.init()
    state = hvd.elastic.ObjectState(**{sys.argv[1]: 0})
    hvd.elastic.run(lambda state: hvd.rank() or print(state.step))(state)
"""


def test_the_greatest_version_on_any_host_wins(launch):
    damaged = as_documented(1, number=9)[:-1]
    store(None, as_documented(2, number=4), as_documented(3, 4, resumes=1, form=2), damaged)
    Path("1/state-0.commit.left.partial").touch()
    result = launch(4, COUNT, "step")
    assert (result.returncode, result.stdout) == (0, "3\n")
    assert result.stderr.count("Resuming from another copy") == 1
    for host in "0123":
        assert os.listdir(host) == ["state-0.commit"]
        assert encoding.label_of(Folder(Path(host)).read(0)).version == (4, 2)


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [
        (as_documented(1, 1)[:-1], "step", "There is no other copy"),
        (as_documented(1, 1, form=3), "step", "format 3, and this hvd reads up to 2. Upgrade"),
        (as_documented(1, 1), "epoch", "holds ['step'], but this ObjectState has ['epoch']"),
    ],
    ids=["damaged", "newer", "another job's"],
)
def test_a_commit_that_cannot_be_used_is_not_overwritten(launch, data, name, message):
    store(data)
    result = launch(None, COUNT, name)
    assert result.returncode == 1
    assert message in result.stderr
    assert Path("0/state-0.commit").read_bytes() == data


def test_a_damaged_commit_that_only_horovodrun_sees_is_an_error(horovodrun):
    Folder(Path("launcher")).write(0, as_documented(1, 1)[:-1])
    env = {"HVD_COMMIT_DIR": "launcher"}
    result = horovodrun("--min-np", 1, script=COUNT.replace("sys.argv[1]", "'step'"), env=env)
    assert (result.returncode, result.stdout) == (1, "")
    assert "There is no other copy" in result.stderr
