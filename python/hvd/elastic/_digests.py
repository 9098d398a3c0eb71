"""Digests of where a script is and of what it holds, which its next process will repeat."""

import argparse
import dataclasses
import dis
import enum
import hashlib
import linecache
import numbers
import os
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

_DEPTH = 5  # to which nested values are compared
_VARIABLE = re.compile("(LOAD|STORE)_(FAST|NAME|GLOBAL|DEREF)")  # in the names of instructions
_RECORDS = argparse.Namespace, types.SimpleNamespace


def of_value(value: object) -> str:
    return _digest(_plain(value))


def of_place() -> str:
    """Of the lines that led here, and the rounds of the loops around those."""
    return _digest([_place_in(frame) for frame in _frames()])


def of_source(file: str) -> str:
    """Of `file`, and the files that led here."""
    files = dict.fromkeys([file, *(frame.f_code.co_filename for frame in _frames())])
    return _digest([linecache.getlines(each) for each in files])


def _frames() -> Iterator[types.FrameType]:
    """The script's, from the innermost. Our own would change with an upgrade."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith("hvd."):
            yield frame
        frame = frame.f_back


def _place_in(frame: types.FrameType) -> object:
    """The frame's line, by its text since edits move it, and the variables of loops around it."""
    names = sorted(set(_loop_variables(frame)))
    rounds = [_plain(frame.f_locals.get(name, frame.f_globals.get(name))) for name in names]
    number, lines = frame.f_lineno, linecache.getlines(frame.f_code.co_filename)
    if not 0 < number <= len(lines):
        return number - frame.f_code.co_firstlineno, rounds
    *before, text = map(str.strip, lines[:number])
    return os.path.basename(frame.f_code.co_filename), text, before.count(text), rounds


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
    if dataclasses.is_dataclass(value):  # which may have slots
        fields = {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    if isinstance(value, _RECORDS) or dataclasses.is_dataclass(value):
        return _plain(fields, depth)
    # Of another object, its names and paths. Its numbers may count what this process has done.
    texts = [item for item in fields.values() if isinstance(item, str | os.PathLike)]
    return type(value).__qualname__, _plain(texts, 1)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
