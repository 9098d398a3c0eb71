"""A work's future, and the order of the calls that its callbacks make.

A communication hook of DDP, such as PowerSGD's, makes further calls in callbacks. Those would race
with the next bucket's, and differently on each rank. So the next call waits for the callbacks.
"""

import threading
from collections.abc import Callable
from types import FrameType

import torch
from torch import Tensor

from hvd._c10d.tensors import Tensors


class _Thread(threading.local):
    runs_callbacks = False
    hook: "Promise | None" = None  # the last that this thread's hook has asked for


this_thread = _Thread()


class Promise:
    """`settle` waits for the work. `result` then returns its tensors, or raises its failure."""

    def __init__(
        self, tensors: Tensors, settle: Callable[[], None], result: Callable[[], list[Tensor]]
    ) -> None:
        devices = {tensor.device for tensor in tensors if tensor.device.type == "cuda"}
        trigger: torch.futures.Future[None] = torch.futures.Future(devices=list(devices))
        # Only an exception within `then` is an error to C++. `set_exception` crashes DDP.
        self.future = trigger.then(lambda _: result())
        self._unkept = [(settle, trigger)]  # whichever thread pops it runs the callbacks
        self._kept = threading.Event()

    def arrange(self, caller: FrameType | None) -> bool:
        """Whether this thread will wait for the work by itself. `caller` asked for the future."""
        if this_thread.runs_callbacks:
            self.keep()  # this callback may wait for it, and the next would be held back
            return True
        if torch._C._current_graph_task_id() == -1:
            return False
        # DDP would wait in C++, deaf to Ctrl-C, for a progress thread that polls at leisure.
        torch.autograd.Variable._execution_engine.queue_callback(self.keep)
        if caller is not None and caller.f_code.co_name != "_engine_run_backward":
            this_thread.hook = self
        return True

    def keep(self) -> None:
        """Wait for the work, and complete the future unless another thread is doing so."""
        for settle, _ in self._unkept.copy():
            settle()
        try:
            _, trigger = self._unkept.pop()
        except IndexError:
            return
        before, this_thread.runs_callbacks = this_thread.runs_callbacks, True
        try:
            trigger.set_result(None)
        finally:
            this_thread.runs_callbacks = before
            self._kept.set()


def await_hook() -> None:
    promise, this_thread.hook = this_thread.hook, None
    if promise is not None and not this_thread.runs_callbacks:
        promise.keep()
        promise._kept.wait()
