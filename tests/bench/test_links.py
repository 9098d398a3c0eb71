"""`hvd-bench links` on real ranks. Their readings are noise, and so are set for a finding."""

import contextlib
import io
import json

import pytest

from hvd.bench import _links
from tests.harness import mpi

WITH_A_SLOW_SENDER = """
    import os
    import sys

    from hvd.bench import cli
    from hvd.bench._links.measuring import Meter, Reading

    def measure(self, steps):
        return {(a, b): Reading(1 if a == 1 else 2, 20) for step in steps for a, b in step}

    Meter.measure = measure
    ranks = map(os.environ.get, ["HOROVOD_RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK"])
    os.environ["HVD_HOST"] = "host" + next(filter(None, ranks))
    sys.exit(cli.main(["links", *sys.argv[1:]]))
"""


def links(*flags):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        return _links.main(list(map(str, flags))), out.getvalue(), err.getvalue()


@pytest.mark.parametrize(("over", "hosts"), [("mpi", "abac"), ("tcp", "aabb")])
def test_every_link_is_measured(on_ranks, tmp_path, over, hosts):
    flags = "--json", tmp_path / "r.json", "--slow-below", 1
    first, *others = on_ranks(4, links, *flags, hosts=hosts, transport=over)
    assert (first[0], others) == (0, [(0, "", "")] * 3)
    result = json.loads((tmp_path / "r.json").read_text())
    assert result["hosts"] == sorted(set(hosts))
    assert result["judged"] == ("no median" not in first[1]) == (len(result["hosts"]) > 2)
    assert "half a round trip" in first[1]
    for key in ("bandwidth_gbit_per_s", "latency_us"):
        for sender, row in enumerate(result[key]):
            assert row.pop(sender) is None
            assert min(row) > 0


@pytest.mark.parametrize("transport", ["mpi", "tcp"])
def test_a_finding_can_fail_the_job_once_all_is_written(launch, tmp_path):
    result = launch(3, WITH_A_SLOW_SENDER, "--fail-if-slow", "-J", "r.json", "--plot", "r.svg")
    assert result.returncode == 1
    assert "Slow host: host1 sends at 1.00 Gbit/s (50% of the median)." in result.stdout
    assert json.loads((tmp_path / "r.json").read_text())["slow_hosts"] == ["host1"]
    assert (tmp_path / "r.svg").read_text().endswith("</svg>\n")


@pytest.mark.parametrize("transport", ["mpi", "tcp"])
def test_ctrl_c_shows_no_traceback(launch):
    script = """
        import os, signal, sys
        import hvd
        from hvd.bench import cli
        from hvd.bench._links.measuring import Meter

        def measure(self, steps):
            if hvd.rank() == 1:
                signal.default_int_handler(signal.SIGINT, None)
            hvd.barrier()

        Meter.measure = measure
        os.environ["HVD_HOST"] = f"host{os.getpid()}"
        sys.exit(cli.main(["links"]))
    """
    result = launch(2, script)
    assert result.returncode != 0
    assert "Measuring all 2 links" in result.stdout
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--json", "missing/r.json"], "cannot write to"),
        (["--json", ""], "name is empty"),
        (["--plot", "r.txt"], "cannot draw"),
        (["--rounds", "1001"], "from 3 to 1000"),
        (["--slow-below", "0.7"], "percentage"),
        (["-b", "8"], "no flag -b; see `hvd-bench links --help`"),
    ],
)
def test_mistakes_are_refused_once_and_before_measuring(on_ranks, flags, words):
    (status, out, err), other = on_ranks(2, links, *flags, hosts="ab")
    assert (status, out, other) == (2, "", (2, "", ""))
    assert words in err


@pytest.mark.own_job
def test_one_host_is_refused_with_the_mend():
    result = mpi.run([*mpi.python_on(None), "-m", "hvd.bench", "links"])
    assert (result.returncode, result.stdout) == (2, "")
    assert "Start a rank on each host" in result.stderr
