"""One tensor's copies on several devices, and which of them holds the latest value."""

from weakref import WeakSet

import torch
from torch import Tensor, nn

from hvd._runtime import recovery
from hvd.train._store.manager import MirrorManager

_all: "WeakSet[Mirrors]" = WeakSet()


class Mirrors:
    """Writes are noticed by autograd's version counters, and a buffer's also by its values.

    Batch normalisation updates its statistics without advancing their versions.
    """

    def __init__(self, main: Tensor, manager: MirrorManager) -> None:
        self.main = main
        self.copies: dict[torch.device, Tensor] = {}
        self.main_leads = False  # it has itself served a training pass since the last sync
        self._manager = manager
        self._versions: dict[torch.device, int] = {}
        self._stamp = _stamp(main)
        self._last: Tensor | None = None  # a buffer's value when it was last spread
        _all.add(self)

    def on(self, device: torch.device) -> Tensor:
        """The copy on `device`, no older than the last write to the main tensor."""
        if _stamp(self.main) != self._stamp:
            self.refresh()
        if device not in self.copies:
            if not self.copies:
                self.refresh()
            self.copies[device] = self._manager._copy(self.main, device)
            self._versions[device] = self.copies[device]._version
        return self.copies[device]

    @torch.no_grad()
    def refresh(self) -> None:
        """Copy the main tensor to every mirror."""
        self._stamp = _stamp(self.main)
        for device, copy in self.copies.items():
            copy.copy_(self.main)
            self._versions[device] = copy._version
        if not isinstance(self.main, nn.Parameter) and self.main.layout is torch.strided:
            self._last = self.main.detach().clone()

    @torch.no_grad()
    def adopt(self, device: torch.device) -> None:
        """Make the value on `device` that of all."""
        if device in self.copies:
            self.main.copy_(self.copies[device])
        if self.copies:
            self.refresh()

    def sync(self, devices: list[torch.device]) -> None:
        """Spread the first of these that has changed: the main tensor, then each of `devices`."""
        leads, self.main_leads = self.main_leads, False
        if not self.copies:
            return
        if not leads and _stamp(self.main) == self._stamp and not self._differs(self.main):
            for device in devices:
                copy = self.copies.get(device)
                if copy is None:
                    continue
                if copy._version != self._versions[device] or self._differs(copy):
                    self.adopt(device)
                    return
        self.refresh()

    def collect(self, devices: list[torch.device]) -> None:
        """Move the sum of the mirrors' gradients, in the main tensor's dtype, into its own.

        By a backward pass, so that its hooks see the sum, and a DistributedOptimizer tells that
        from what it has reduced.
        """
        main, is_trainable = self.main, self.main.requires_grad
        with torch.inference_mode(False), torch.no_grad():
            if (total := self._take_gradients(devices)) is None:
                return
            try:  # it may have been frozen since the mirrors' passes, or be a computed tensor
                torch.autograd.backward(main.requires_grad_(True), total, retain_graph=True)
            finally:
                main.requires_grad_(is_trainable)

    def assign(self, device: torch.device, value: Tensor) -> None:
        """Give `device` a new copy, since a pending backward pass may need the old one."""
        if isinstance(value, Tensor) and value.shape == self.main.shape:
            self._manager._release(self.copies[device])
            self.copies[device] = self._manager._copy(value, device)
            self._versions[device] = -1

    def keep_only(self, devices: list[torch.device]) -> None:
        for device in [device for device in self.copies if device not in devices]:
            self._manager._release(self.copies.pop(device))

    def _take_gradients(self, devices: list[torch.device]) -> Tensor | None:
        total = None
        for copy in map(self.copies.get, devices):
            if copy is None or copy.grad is None:
                continue
            grad, copy.grad = copy.grad.to(self.main.device, self.main.dtype), None
            if total is None:
                total = grad
            else:
                total = grad.add_(total) if total.is_sparse else total.add_(grad)
        return total

    def _differs(self, tensor: Tensor) -> bool:
        if self._last is None:
            return False
        last = self._last.to(tensor.device, tensor.dtype)
        return not torch.allclose(tensor, last, rtol=0, atol=0, equal_nan=True)


def _drop_gradients() -> None:
    """They are those of a step that a recovery has undone."""
    for mirrors in _all:
        for copy in mirrors.copies.values():
            copy.grad = None


recovery.fresh_starts.append(_drop_gradients)


def _stamp(tensor: Tensor) -> tuple[int, int]:
    """Changes when the tensor is written in place, or is given other memory."""
    version = 0 if tensor.is_inference() else tensor._version
    return version, tensor.data_ptr() if tensor.layout is torch.strided else 0
