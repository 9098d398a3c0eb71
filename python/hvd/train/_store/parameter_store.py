"""ParameterStore: one model's parameters, mirrored on several devices."""

from collections.abc import Iterable
from typing import Any, overload

import torch
from torch import Tensor, nn

from hvd._common import explain
from hvd.torch._sharding import placement_of
from hvd.train._store.devices import Device, device_named, distinct_devices, with_index
from hvd.train._store.manager import MirrorManager
from hvd.train._store.mirrors import Mirrors
from hvd.train._store.servers import ParameterServer


class ParameterStore:
    """Maps each parameter, or buffer, to one mirror on each device.

    The parameter itself is the master, which the optimizer steps. It is also the mirror on its own
    device, unless `copy` is true or the manager asks for another dtype.
    """

    def __init__(self, manager: MirrorManager | None = None, copy: bool = False) -> None:
        if not isinstance(manager, MirrorManager | None):
            problem = f"manager is a {type(manager).__qualname__}. Pass a MirrorManager, or None."
            raise TypeError(explain("ParameterStore", problem))
        self._manager = MirrorManager() if manager is None else manager
        self._copy = copy
        self._server: ParameterServer | None = None
        self._devices = [self._manager.device]
        self._mirrors: dict[Tensor, Mirrors] = {}

    def get_manager(self) -> MirrorManager:
        """Return the `MirrorManager` that owns the mirrors' memory."""
        return self._manager

    def set_parameter_server(self, server: ParameterServer, devices: Iterable[Device]) -> None:
        """Train on `devices` through `server`. Mirrors on other devices are synced, then freed.

        Several mirrors on the CPU are named `"cpu:0"`, `"cpu:1"` and so on.
        """
        operation = "set_parameter_server"
        self._check_open(operation)
        if not isinstance(server, ParameterServer):
            problem = (
                f"server is a {type(server).__qualname__}. Pass a ParameterServer, such as "
                "LocalParameterServer(optimizer)."
            )
            raise TypeError(explain(operation, problem))
        names = distinct_devices(operation, devices)
        self.collect_gradients()
        self.sync()
        for mirrors in self._mirrors.values():
            mirrors.keep_only(names)
        self._server, self._devices = server, names

    @overload
    def get_value(self, parameter: Tensor, device: Device, training: bool) -> Tensor: ...
    @overload
    def get_value(self, parameter: None, device: Device, training: bool) -> None: ...

    def get_value(self, parameter: Tensor | None, device: Device, training: bool) -> Tensor | None:
        """The mirror of `parameter` on `device`, which is made on first use. None gives None.

        It is refreshed if the parameter has been written since. A copy gathers gradients if
        `training` is true and the parameter is trainable.
        """
        name = self._known("get_value", device)
        if parameter is None:
            return None
        if not isinstance(parameter, Tensor):
            problem = f"parameter is a {type(parameter).__qualname__}. Pass a tensor."
            raise TypeError(explain("get_value", problem))
        return self._value(parameter, name, training)

    def call(self, module: nn.Module, device: Device, /, *args: Any, **kwargs: Any) -> Any:
        """Run `module(*args, **kwargs)` on the mirrors on `device`.

        The arguments are neither moved nor cast.
        """
        name = self._known("call", device)
        buffers = dict(module.named_buffers())
        given = {
            key: mirror
            for key, tensor in (*module.named_parameters(), *buffers.items())
            if (mirror := self._value(tensor, name, torch.is_grad_enabled())) is not tensor
        }
        afterwards = dict(given)  # torch puts in it what the module assigns to its buffers
        result = torch.func.functional_call(module, afterwards, args, kwargs)
        for key, buffer in module.named_buffers():
            if key not in given:
                self._note_use(buffers.get(key, buffer), buffer, module.training)
            elif afterwards[key] is not given[key]:
                self._mirrors[buffer].assign(name, afterwards[key])
        return result

    def collect_gradients(self) -> None:
        """Move the mirrors' gradients into each parameter's `.grad`, through its hooks."""
        self._check_open("collect_gradients")
        for mirrors in self._mirrors.values():
            mirrors.collect(self._devices)

    def update_all_parameters(self) -> None:
        """Have the server step once on the mirrors' gradients, clear those, and refresh mirrors."""
        self._check_open("update_all_parameters")
        if self._server is None:
            problem = "there is no server. Call set_parameter_server(server, devices) first."
            raise RuntimeError(explain("update_all_parameters", problem))
        self.collect_gradients()
        self._server.update(len(self._devices))
        for parameter, mirrors in self._mirrors.items():
            if parameter.requires_grad:
                mirrors.refresh()

    def sync(self) -> None:
        """Give each parameter and all its mirrors the latest value, wherever it was written.

        If several were written, the parameter itself wins, and otherwise the earliest device. A
        write to a mirror's `.data` goes unnoticed, so follow that with `adopt_mirrors`.
        """
        self._check_open("sync")
        for mirrors in self._mirrors.values():
            mirrors.sync(self._devices)

    def refresh_mirrors(self) -> None:
        """Overwrite every mirror with its parameter."""
        self._check_open("refresh_mirrors")
        for mirrors in self._mirrors.values():
            mirrors.refresh()

    def adopt_mirrors(self, device: Device) -> None:
        """Overwrite every parameter, and its other mirrors, with its mirror on `device`."""
        name = self._known("adopt_mirrors", device)
        for mirrors in self._mirrors.values():
            mirrors.adopt(name)

    def _sync_untrained(self) -> None:
        """`sync` what `update_all_parameters` leaves alone: buffers and frozen parameters."""
        for tensor, mirrors in self._mirrors.items():
            if not tensor.requires_grad:
                mirrors.sync(self._devices)

    def _value(self, tensor: Tensor, device: torch.device, training: bool) -> Tensor:
        if not isinstance(tensor, nn.Parameter) and placement_of(tensor):
            return tensor  # a sharded table's rows, which its own step updates where they are
        is_own = not self._copy and with_index(tensor.device) == device
        if is_own and self._manager._dtype_for(tensor) == tensor.dtype:
            return tensor
        mirror = self._mirrors_of(tensor).on(device)
        if training:
            return mirror.requires_grad_(tensor.requires_grad)
        return mirror.detach() if mirror.requires_grad else mirror

    def _mirrors_of(self, tensor: Tensor) -> Mirrors:
        if tensor not in self._mirrors:
            self._mirrors[tensor] = Mirrors(tensor, self._manager)
        return self._mirrors[tensor]

    def _note_use(self, before: Tensor, buffer: Tensor, training: bool) -> None:
        """A call has used `buffer` itself, and may have put it in the place of `before`."""
        if before is not buffer and before in self._mirrors:
            self._mirrors.pop(before).keep_only([])
        if training:
            self._mirrors_of(buffer).main_leads = True

    def _known(self, operation: str, device: Device) -> torch.device:
        self._check_open(operation)
        name = device_named(operation, device)
        if name not in self._devices:
            problem = (
                f"device {name} is unknown to this store, which has "
                f"{', '.join(map(str, self._devices))}. List it in set_parameter_server."
            )
            raise ValueError(explain(operation, problem))
        return name

    def _check_open(self, operation: str) -> None:
        if self._manager.closed:
            problem = "the manager is closed, and the mirrors are gone. Make a new ParameterStore."
            raise RuntimeError(explain(operation, problem))
