"""Running the loss function on each of a process's devices."""

import math
import numbers
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hvd._common import explain
from hvd.torch._sharding import placement_of
from hvd.train._checkpoint import Names
from hvd.train._loop.alignment import saved_buffers
from hvd.train._loop.batches import move_batch
from hvd.train._store import (
    Device,
    ParameterServer,
    ParameterStore,
    device_list,
    device_named,
    distinct_devices,
)

LossFunction = Callable[[Any, Any], tuple[Tensor, Any]]


class Replicas:
    """The model on each of `devices`, or with None the model as it is."""

    def __init__(
        self,
        operation: str,
        model: nn.Module,
        loss_fn: LossFunction,
        devices: Iterable[Device] | None,
    ) -> None:
        if not isinstance(model, nn.Module):
            problem = f"model is a {type(model).__qualname__}. Pass a torch.nn.Module."
            raise TypeError(explain(operation, problem))
        if not callable(loss_fn):
            problem = f"loss_fn is {loss_fn!r}. Pass a function of (model, batch)."
            raise TypeError(explain(operation, problem))
        self.model = model
        self.devices = [] if devices is None else _numbered(operation, devices)
        self.store = ParameterStore()
        self._loss = _Loss(model, loss_fn)
        if self.devices:
            self.store.set_parameter_server(_NoUpdates(), self.devices)

    def __len__(self) -> int:
        return len(self.devices) or 1

    def forward(self, slot: int, batch: Any) -> Any:
        if not self.devices:
            return self._loss.forward(batch)
        device = self.devices[slot]
        return self.store.call(self._loss, device, move_batch(batch, device))

    def forward_dummy(self, slot: int, batch: Any, shared: set[Tensor]) -> Any:
        """`forward`, on copies of the buffers other than the `shared` ones."""
        device = self.devices[slot] if self.devices else None
        tensors = {name: self._on(slot, tensor) for name, tensor in self._loss.named_parameters()}
        for name, buffer in self._loss.named_buffers():
            mirror = self._on(slot, buffer)
            tensors[name] = mirror if buffer in shared else mirror.clone()
        batch = batch if device is None else move_batch(batch, device)
        return torch.func.functional_call(self._loss, tensors, (batch,))

    @contextmanager
    def discarding(self, slot: int) -> Iterator[None]:
        """Within this, a backward pass runs in full, but adds to no parameter's gradient."""
        with ExitStack() as hooks:
            for param in self.model.parameters():
                if param.requires_grad:
                    view: Any = self._on(slot, param).expand_as(param)
                    accumulator = view.grad_fn.next_functions[0][0]
                    hooks.enter_context(accumulator.register_prehook(lambda _: (None,)))
            yield

    def mirrored_buffers(self) -> list[dict[str, Tensor]]:
        """For each device, the buffers that it has apart from the model's, by their plain names."""
        names, buffers = Names(self.model), saved_buffers(self.model)
        return [
            {
                names.plain(name): mirror
                for name, buffer in buffers.items()
                if (mirror := self._on(slot, buffer)) is not buffer
            }
            for slot in range(len(self.devices))
        ]

    @contextmanager
    def showing_buffers(self) -> Iterator[None]:
        """Within this, a buffer that is on none of the devices has the first device's value."""
        with ExitStack() as undo:
            for buffer in set(saved_buffers(self.model).values()):
                mirrors = [self._on(slot, buffer) for slot in range(len(self))]
                if all(mirror is not buffer for mirror in mirrors):
                    # Through `data`, since the store would spread a write to all mirrors.
                    undo.callback(setattr, buffer, "data", buffer.data)
                    buffer.data = mirrors[0].detach().to(buffer.device, copy=True)
            yield

    @torch.no_grad()
    def restore_buffers(self, saved: list[dict[str, Tensor]]) -> None:
        """Take back `mirrored_buffers`, so that `close` too does what it would have done."""
        if not self.devices:
            return
        for mirrors, values in zip(self.mirrored_buffers(), saved, strict=False):
            for name in mirrors.keys() & values.keys():
                mirrors[name].copy_(values[name])
        for buffer in saved_buffers(self.model).values():
            if placement_of(buffer) is None and self._on(0, buffer) is buffer:
                self.store._note_use(buffer, buffer, training=True)

    def close(self) -> None:
        """Bring the buffers' latest values back to the model, and free the mirrors."""
        with self.store.get_manager():
            self.store.sync()

    def _on(self, slot: int, tensor: Tensor) -> Tensor:
        if not self.devices:
            return tensor
        return self.store.get_value(tensor, self.devices[slot], torch.is_grad_enabled())


def checked_result(operation: str, result: Any) -> tuple[Tensor, float]:
    """What the loss function returned, as (0-d loss, count)."""
    mend = "Return (mean loss as a tensor, number of examples)."
    if not isinstance(result, tuple | list) or len(result) != 2:
        problem = f"loss_fn returned a {type(result).__qualname__}. {mend}"
        raise TypeError(explain(operation, problem))
    loss, count = result
    if isinstance(loss, numbers.Real):
        loss = torch.tensor(loss, dtype=torch.float64)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        shown = f"of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
        raise ValueError(explain(operation, f"loss_fn returned a loss {shown}. {mend}"))
    number = count.item() if isinstance(count, Tensor) and count.numel() == 1 else count
    if not isinstance(number, numbers.Real) or not 0 <= float(number) < math.inf:
        raise ValueError(explain(operation, f"loss_fn returned the count {count!r}. {mend}"))
    if number and torch.is_grad_enabled() and not loss.requires_grad:
        problem = "loss_fn returned a loss that has no gradient. Do not detach it, or call item()."
        raise ValueError(explain(operation, problem))
    return loss.reshape(()), float(number)


class _Loss(nn.Module):
    """Holds the model, so that mirrors stay in place for the whole of the loss function."""

    def __init__(self, model: nn.Module, loss_fn: LossFunction) -> None:
        super().__init__()
        self.model = model
        self._compute = partial(loss_fn, model)

    def forward(self, batch: Any) -> Any:
        return self._compute(batch)


class _NoUpdates(ParameterServer):
    """The loops weight the gradients themselves, and validation has none."""

    def update(self, mirrors: int) -> None:
        pass


def _numbered(operation: str, devices: Iterable[Device]) -> list[torch.device]:
    """The devices, of which the CPU may be listed any number of times."""
    names = [device_named(operation, device) for device in device_list(operation, devices)]
    numbers = iter(range(len(names)))
    names = [torch.device("cpu", next(numbers)) if name.type == "cpu" else name for name in names]
    return distinct_devices(operation, names)
