"""hvd against the values and exception classes that real Horovod gave."""

import math

import pytest

from tests.compat.horovod import cases, record


def alike(a, b):
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-6)
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(alike(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(alike, a, b))
    return type(a) is type(b) and a == b


def is_as_intended(theirs, ours, reason):
    if reason is None:
        return alike(theirs, ours)
    raised = [each["raises"] for each in ours if isinstance(each, dict) and "raises" in each]
    return not alike(theirs, ours) and all(name in reason for name in raised)


def assert_like_horovod(recorded, found):
    assert found.keys() == recorded.keys(), "the cases have changed: run record.py"
    surprises = [
        f"{name} ({reason or 'should be alike'})\n  Horovod: {recorded[name]}\n  hvd:     {ours}"
        for name, (ours, reason) in found.items()
        if not is_as_intended(recorded[name], ours, reason)
    ]
    assert not surprises, "\n".join(surprises)


@pytest.mark.parametrize("size", record.SIZES)
def test_torch(on_ranks, size):
    assert_like_horovod(record.read("torch", size), on_ranks(size, cases.run, "torch")[0])


@pytest.mark.parametrize("size", record.SIZES)
def test_tensorflow(on, size):
    found = on("tensorflow", size, lambda: cases.run("tensorflow"))[0]
    assert_like_horovod(record.read("tensorflow", size), found)
