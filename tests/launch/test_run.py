"""`horovod.run`. Its functions are nested, so they travel by value as a script's do."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

import horovod
from hvd.launch import _runner

pytestmark = pytest.mark.own_job


def test_each_rank_returns_its_result(either, monkeypatch, capsys):
    Path("beside").mkdir()
    Path("beside/my_model.py").write_text("OFFSET = 10")
    monkeypatch.syspath_prepend("beside")
    data = np.arange(1_000_000.0)

    def work(scale, *, name):
        import my_model

        import hvd

        hvd.init()
        print("hello from", hvd.rank())
        secrets = [variable for variable in os.environ if variable.startswith("HVD_RUN")]
        return name, hvd.rank() + my_model.OFFSET, secrets, hvd.allreduce(data * scale, op=hvd.Sum)

    with pytest.warns(DeprecationWarning, match="Use num_proc"):
        results = horovod.run(work, args=(2,), kwargs={"name": "n"}, np=3)
    assert [result[:3] for result in results] == [("n", 10 + rank, []) for rank in range(3)]
    for result in results:
        np.testing.assert_array_equal(result[3], data * 6)
    assert "hello from 2\n" in capsys.readouterr().out


def test_the_first_traceback_reaches_the_caller(either):
    def work():
        import hvd

        hvd.init()
        if hvd.rank() == 1:
            raise KeyError("no such layer")
        hvd.allreduce(np.ones(2))

    with pytest.raises(RuntimeError, match=r"^mpirun failed with exit code 1") as error:
        horovod.run(work, num_proc=2)
    assert "Rank 1 failed first" in str(error.value)
    assert "in work" in str(error.value)
    assert str(error.value).endswith("KeyError: 'no such layer'")


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda: sys.exit(0), r"ranks \[0\] exited without a result"),
        (lambda: os._exit(5), "exit code 5: rank 0"),
        (lambda: (n for n in "not picklable"), "cannot pickle 'generator'"),
    ],
    ids=["exits", "dies", "unpicklable"],
)
def test_a_rank_with_no_result_is_an_error(work, message):
    with pytest.raises(RuntimeError, match=message):
        horovod.run(work)


@pytest.mark.parametrize("choice", ["use_mpi", "use_gloo"])
def test_across_hosts(fake_ssh, choice):
    if choice == "use_mpi" and not _runner.is_mpich():
        pytest.skip("needs a loopback address to pass for a host")
    fake_ssh()
    hosts = {"hosts": "localhost:1,127.0.0.2:1", "min_num_proc": 2, "num_proc": 2, choice: True}
    names = horovod.run(lambda: os.environ["HOROVOD_HOSTNAME"], **hosts)
    assert names == ["localhost", "127.0.0.2"]


@pytest.mark.parametrize(
    "options",
    [
        {"hosts": "a:1", "hostfile": "hosts"},
        {"use_gloo": True, "use_mpi": True},
        {"num_proc": 0},
        {"num_proc": 2, "min_num_proc": 0},
        {"ssh_port": 0},
        {"ssh_identity_file": "absent"},
    ],
)
def test_wrong_options_are_refused(options):
    with pytest.raises(ValueError, match=r"\. [A-Z]"):  # a cause, then a mend
        horovod.run(print, **options)
