"""From the arguments `num_partitions` and `process_set` to a tensor-parallel group."""

from collections.abc import Iterator
from contextlib import contextmanager

from hvd import _runtime
from hvd._collectives import all_or_none
from hvd._common import explain
from hvd._process_set import ProcessSet, engine_of, global_process_set
from hvd.parallel._base.checks import whole_number
from hvd.torch._sharding import Group, Siblings, consecutive_group, register_parallel_groups


def named_group(operation: str, process_set: ProcessSet, siblings: Siblings) -> Group:
    index = engine_of(process_set, operation).rank
    return Group(tuple(process_set.ranks or ()), index, siblings)


def chosen_group(operation: str, count: int | None, process_set: ProcessSet | None) -> Group:
    """This rank's tensor-parallel group, found without communication.

    It is `process_set`, or else `count` consecutive ranks; by default all.
    """
    if count is not None:
        count = whole_number(operation, "the number of partitions", count)
    if process_set is not None:
        group = named_group(operation, process_set, Siblings.UNKNOWN)
        if count not in (None, 1, group.size):
            problem = f"{count} partitions do not fit the ranks {list(group.ranks)}. Pass only one."
            raise ValueError(explain(operation, problem))
        return group
    if count != 1 and _runtime.size() % (count or 1):
        divisors = [k for k in range(1, _runtime.size() + 1) if _runtime.size() % k == 0]
        problem = (
            f"{count} partitions do not divide {_runtime.size()} ranks. Pass one of {divisors}."
        )
        raise ValueError(explain(operation, problem))
    return consecutive_group(count or _runtime.size())


@contextmanager
def building(
    operation: str, count: int | None, process_set: ProcessSet | None
) -> Iterator[tuple[Group, dict[str, object]]]:
    """The chosen group, for a block that succeeds on all the ranks concerned or on none."""
    if process_set is not None:
        engine_of(process_set, operation)  # nobody waits for a rank outside the set
    elif count != 1:
        _runtime.size()  # raises before init
    among = process_set or (None if count == 1 else global_process_set)
    with all_or_none(operation, among) as same:
        group = chosen_group(operation, count, process_set)
        same["the number of partitions"] = group.size
        yield group, same
    if group.siblings is Siblings.RUNS and group.size > 1:
        register_parallel_groups(group.size)
