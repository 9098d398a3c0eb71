"""Ranks for workers that an engine has spread over hosts."""

from hvd import _executors


def test_ranks_are_consecutive_on_uneven_hosts():
    assert [tuple(place) for place in _executors.assign("abcbcc")] == [
        ("a", 0, 6, 0, 1, 0, 3),
        ("b", 1, 6, 0, 2, 1, 3),
        ("c", 3, 6, 0, 3, 2, 3),
        ("b", 2, 6, 1, 2, 0, 2),
        ("c", 4, 6, 1, 3, 1, 2),
        ("c", 5, 6, 2, 3, 0, 1),
    ]


def test_interfaces_may_be_given_in_any_form():
    forms = {"b", "a"}, "a, b", ["a", "b"]
    assert [_executors.interface_names(form) for form in forms] == [["a", "b"]] * 3
    assert _executors.interface_variables(_executors.interface_names(None)) == {}
