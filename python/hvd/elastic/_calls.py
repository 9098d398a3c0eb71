"""Which stored state a call of `run` goes on from.

A script that starts again may skip what it has finished, so the order of its calls says little. A
call is known by its function, and by how the script came to it.
"""

import argparse
import collections
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import itertools
import linecache
import numbers
import os
import re
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from hvd import _runtime
from hvd.elastic._commits import Call, Label

_DEPTH = 5  # to which nested inputs are compared
_VARIABLE = re.compile("(LOAD|STORE)_(FAST|NAME|GLOBAL|DEREF)")  # in the names of instructions
_RECORDS = argparse.Namespace, types.SimpleNamespace


class Unclear(Exception):
    """The call may or may not be the one that committed the state of this index."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(reason)
        self.index = index


def name_of(func: Callable[..., Any]) -> str:
    func = _innermost(func)
    name = getattr(func, "__qualname__", type(func).__qualname__)
    return f"{name} in {os.path.basename(file)}" if (file := _file_of(func)) else name


def describe(func: Callable[..., Any], inputs: object, caller: types.FrameType | None) -> Call:
    """It reads the code of each frame, from `caller` outwards."""
    place, files = [], [_file_of(_innermost(func))]
    while caller is not None:
        place.append(_place_in(caller))
        files.append(caller.f_code.co_filename)
        caller = caller.f_back
    parts = place, _plain(inputs), [linecache.getlines(file) for file in dict.fromkeys(files)]
    place_digest, inputs_digest, source_digest = map(_digest, parts)
    return Call(name_of(func), place_digest, inputs_digest, source_digest, _runtime.size())


def choose(
    call: Call, labels: Mapping[int, Label], own: Collection[int], taken: Collection[int]
) -> int:
    """The index of the call's state, which is not among `labels` if it has yet to commit.

    `own` are the states that this launch has committed. This process has `taken` others already,
    and `labels` leaves those out.
    """
    following = max(taken, default=-1) + 1
    if following in labels and not labels[following].calls:  # format 1 knows only the order
        return following
    # An earlier launch's state that never trained is as good as none.
    live = [index for index in sorted(labels) if index in own or labels[index].version.number]
    last = max(live, default=-1)
    earlier = {i: c for i in sorted(labels) for c in labels[i].calls if c.function == call.function}

    if twins := [index for index in earlier if earlier[index].place == call.place]:
        equal = [index for index in twins if earlier[index].inputs == call.inputs]
        index = (equal or twins)[0]
        if not equal and len({earlier[each].inputs for each in twins if each in live}) > 1:
            raise Unclear(index, "several states come from this call, all with other arguments")
        if index == last and labels[index].is_finished:  # so this may be new work
            if not equal and (index not in own or earlier[index].size == call.size):
                raise Unclear(index, "this call has finished before, with other arguments")
            if index not in own and earlier[index].source != call.source:
                raise Unclear(index, "that job has finished, and this script is not the same")
        return index

    kin = [index for index in live if index in earlier]
    if any(not labels[index].is_finished for index in kin):
        if len(kin) > 1:
            raise Unclear(kin[0], "several states come from other calls of this function")
        return kin[0]  # the script has been edited
    if last >= following and last not in own:
        index = kin[0] if kin else min(index for index in live if index >= following)
        names = " and ".join(each.function for each in labels[index].calls) or "a script"
        raise Unclear(index, f"an earlier job has committed from another call, of {names}")
    return next(index for index in itertools.count(following) if index not in live)


def _innermost(func: Callable[..., Any]) -> Callable[..., Any]:
    func = inspect.unwrap(func)
    return _innermost(func.func) if isinstance(func, functools.partial) else func


def _file_of(func: Callable[..., Any]) -> str:
    return func.__code__.co_filename if hasattr(func, "__code__") else ""


def _place_in(frame: types.FrameType) -> object:
    """The frame's line, by its text since edits move it, and the variables of loops around it."""
    variables = collections.ChainMap(dict(frame.f_locals), frame.f_globals)
    rounds = [_plain(variables.get(name)) for name in sorted(set(_loop_variables(frame)))]
    number, lines = frame.f_lineno, linecache.getlines(frame.f_code.co_filename)
    if not 0 < number <= len(lines):
        return number - frame.f_code.co_firstlineno, rounds
    *before, text = map(str.strip, lines[:number])
    return text, before.count(text), rounds


def _loop_variables(frame: types.FrameType) -> Iterator[str]:
    """The names on the first line of each loop that the frame is in.

    They come from its bytecode, as a function that `horovod.run` has sent has no source.
    """
    code = frame.f_code
    lines = {at: line for start, end, line in code.co_lines() if line for at in range(start, end)}
    steps = [step for step in dis.get_instructions(code) if step.offset in lines]
    for jump in steps:
        is_backward = "JUMP" in jump.opname and jump.argval <= jump.offset
        if not is_backward and jump.opname != "FOR_ITER":
            continue
        start, end = sorted((jump.offset, jump.argval))
        if start <= frame.f_lasti < end:
            loop = [step for step in steps if start <= step.offset < end]
            first = min(lines[step.offset] for step in loop)
            for step in loop:
                if lines[step.offset] == first and _VARIABLE.match(step.opname):
                    yield from step.argval if isinstance(step.argval, tuple) else [step.argval]


def _plain(value: Any, depth: int = _DEPTH) -> object:
    """What there is to `value` that another process would print alike."""
    if value is None or isinstance(value, str | numbers.Number | enum.Enum | os.PathLike | range):
        return str(value)
    if not depth:
        return None
    if isinstance(value, list | tuple):
        return [_plain(item, depth - 1) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_plain(item, depth - 1)) for item in value)
    if isinstance(value, dict):
        return sorted(repr([_plain(part, depth - 1) for part in item]) for item in value.items())
    if isinstance(value, type | types.FunctionType):
        return value.__qualname__
    fields = getattr(value, "__dict__", {})
    if isinstance(value, _RECORDS) or dataclasses.is_dataclass(value):
        return _plain(fields, depth)
    # Of another object, its names and paths. Its numbers may count what this process has done.
    texts = [item for item in fields.values() if isinstance(item, str | os.PathLike)]
    return type(value).__qualname__, _plain(texts, 1)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
