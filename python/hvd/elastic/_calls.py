"""Which stored state a call of `run` goes on from.

A script that starts again may skip what it has finished, so the order of its calls says little. A
state is known by where the script built it, and then by the first call that it is passed to.
"""

import functools
import inspect
import itertools
import os
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

from hvd import _runtime
from hvd.elastic import _digests
from hvd.elastic._commits import Call, Label


class Unclear(Exception):
    """The call may or may not be the one that committed the state of this index."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(reason)
        self.index = index


def describe(func: Callable[..., Any], origin: str, inputs: object) -> Call:
    """The call that is under way. It reads the code of each frame."""
    func = _innermost(func)
    code = getattr(func, "__code__", None)
    name = getattr(func, "__qualname__", type(func).__qualname__)
    # A function that reads the command line itself sees what has changed in it.
    command_line = [] if code and "argv" in code.co_names else sys.argv[1:]
    source = _digests.of_source(code.co_filename if code else "")
    return Call(
        function=f"{name} in {os.path.basename(code.co_filename)}" if code else name,
        origin=origin,
        place=_digests.of_place(),
        inputs=_digests.of_value(inputs),
        script=_digests.of_value([source, command_line]),
        size=_runtime.size(),
    )


def choose(
    call: Call, labels: Mapping[int, Label], own: Collection[int], taken: Collection[int]
) -> int:
    """The index of the call's state, which is not among `labels` if it has yet to commit.

    `own` are the states that this launch has committed. This process has `taken` others already,
    and `labels` leaves those out.
    """
    following = max(taken, default=-1) + 1
    if following in labels and not labels[following].call.function:  # format 1 knows only the order
        return following
    earlier = {index: labels[index].call for index in sorted(labels)}
    # An earlier launch's state that never trained is as good as none.
    live = [index for index in earlier if index in own or labels[index].version.number]
    last = max(live, default=-1)

    if twins := [index for index in earlier if earlier[index].origin == call.origin]:
        alike = [index for index in twins if _work(earlier[index]) == _work(call)]
        index = (alike or twins)[0]
        if not alike and len({_work(earlier[each]) for each in twins if each in live}) > 1:
            raise Unclear(index, "several states were built here, all for other calls")
        if index in own:
            _check_within_launch(call, index, labels[index], is_last=index == last)
        elif index in live:
            _check_across_launches(
                call, index, earlier[index], has_finished=labels[last].is_finished
            )
        return index

    kin = [index for index in live if earlier[index].function == call.function]
    if any(not labels[index].is_finished for index in kin):
        if len(kin) > 1:
            raise Unclear(kin[0], "several states come from other calls of this function")
        return kin[0]  # the script has been edited
    if last >= following and last not in own:
        index = kin[0] if kin else min(index for index in live if index >= following)
        raise Unclear(index, _from_another_call(earlier[index]))
    return next(index for index in itertools.count(following) if index not in live)


def _check_within_launch(call: Call, index: int, label: Label, *, is_last: bool) -> None:
    # Otherwise the state is passing on to its next phase, or to another number of ranks.
    is_repeated = (label.call.place, label.call.size) == (call.place, call.size)
    if is_last and label.is_finished and is_repeated and label.call.inputs != call.inputs:
        raise Unclear(index, "this call has finished before, with other arguments")


def _check_across_launches(call: Call, index: int, earlier: Call, *, has_finished: bool) -> None:
    """An unfinished job may have been corrected. After a finished one, a change may be new work."""
    if earlier.function != call.function and (has_finished or earlier.script != call.script):
        raise Unclear(index, _from_another_call(earlier))
    if has_finished and earlier.script != call.script:
        raise Unclear(index, "that job has finished, and had another script or command line")
    if has_finished and earlier.inputs != call.inputs:
        raise Unclear(index, "this call has finished before, with other arguments")


def _from_another_call(earlier: Call) -> str:
    return f"an earlier job has committed from another call, of {earlier.function or 'a script'}"


def _work(call: Call) -> tuple[str, str]:
    return call.function, call.inputs


def _innermost(func: Callable[..., Any]) -> Callable[..., Any]:
    func = inspect.unwrap(func)
    return _innermost(func.func) if isinstance(func, functools.partial) else func
