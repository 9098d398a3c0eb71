"""Every import path, name, signature and flag of each release is still there."""

import pkgutil
import re
from types import SimpleNamespace

import pytest

from tests.compat import surface
from tests.harness.mpi import ROOT


def test_the_core_and_torch(on_ranks, release):
    count, faults = on_ranks(2, surface.faults, release, "torch")[0]
    assert count and not faults, "\n".join(faults)


@pytest.mark.parametrize("job", ["tensorflow", "keras2"])
def test_tensorflow_and_keras(on, release, job):
    count, faults = on(job, 1, lambda: surface.faults(release, job))[0]
    assert count and not faults, "\n".join(faults)


@pytest.mark.parametrize("command", surface.COMMANDS)
def test_flags(release, command):
    def value_counts(lines):
        return {(flag, line.count("VALUE")) for line in lines for flag in re.findall(r"-\S+", line)}

    recorded = value_counts(surface.read(release / "surface.txt")[command])
    assert recorded and recorded <= value_counts(surface.flags(command))


@pytest.mark.parametrize(
    ("flag", "values"),
    [
        ("", "all allreduce allgather reducescatter broadcast alltoall allreduce,broadcast"),
        ("-d", "all int8 uint8 int32 uint32 int64 uint64"),
        ("-d", "float16 bfloat16 float32 float64 half float double"),
        ("-o", "all sum avg min max prod"),
        ("-a", "rank0 mean min max 0 1 2 3"),
        ("-b", "8 64K 128M 1.5G"),
        ("--algorithm", "auto ring doubling ring,auto"),
        ("--device", "cpu cuda"),
    ],
)
def test_the_values_of_hvd_benchs_flags(flag, values):
    def status(value):  # a value is checked before the --help that follows it
        return surface.run_command("hvd-bench", *flag.split(), value, "--help")[0]

    assert {value: status(value) for value in values.split()} == dict.fromkeys(values.split(), 0)
    assert status("nonsense") == 2


@pytest.mark.parametrize(
    ("script", "flag"), [("horovodrun", "-np"), ("hvdrun", "-np"), ("hvd-bench", "--minbytes")]
)
def test_the_installed_commands(script, flag, capsys, monkeypatch):
    target = re.search(rf'^{script} = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    monkeypatch.setattr("sys.argv", [script, "--help"])
    with pytest.raises(SystemExit):
        pkgutil.resolve_name(target[1])()
    assert flag in capsys.readouterr().out


@pytest.mark.parametrize(
    ("now", "is_compatible"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a, b=1, new=0, *, c=2, newer=0: 0, True),
        (lambda a=0, b=1, c=2, **more: 0, True),
        (lambda a, *, c=2: 0, False),
        (lambda a, b=1: 0, False),
        (lambda z, b=1, *, c=2: 0, False),
        (lambda a, b=3, *, c=2: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, new=0, b=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, new: 0, False),
    ],
)
def test_a_signature_may_only_grow(now, is_compatible):
    fault = surface.fault(SimpleNamespace(f=now), "f(a, b=1, *, c=2)", None)
    assert (fault is None) == is_compatible


@pytest.mark.parametrize("line", ["gone", "f(*args)", "f(**kwargs)", "n = 2", "Error < OSError"])
def test_other_changes_are_faults(line):
    assert surface.fault(SimpleNamespace(f=lambda: 0, n=1, Error=KeyError), line, None)
