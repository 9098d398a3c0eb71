"""Keeps torch.compile out of our classes, as it stays out of torch's own, which are C++."""

import inspect
from typing import Any, TypeVar

import torch

T = TypeVar("T", bound=type)


def untraced(ours: T) -> T:
    """`torch.compiler.disable` would import Dynamo, which takes seconds, and slow every call."""
    frames: Any = torch._C._dynamo.eval_frame
    with_all_callees = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for member in vars(ours).values():
        function = member.fget if isinstance(member, property) else member
        if inspect.isfunction(function):
            frames.set_code_exec_strategy(function.__code__, with_all_callees)
    return ours
