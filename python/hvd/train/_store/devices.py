"""Naming devices. The CPU may be several, "cpu:0", "cpu:1" and so on, each with its own mirrors."""

from collections.abc import Iterable
from typing import Any

import torch

from hvd._common import explain

Device = torch.device | str | int


def device_named(operation: str, device: Device) -> torch.device:
    """The one name of `device`, which has an index."""
    try:
        parsed = torch.device(device)
        if parsed.index is not None:
            return parsed
        return with_index(torch.empty(0, device=parsed).device)
    except (AssertionError, ImportError, RuntimeError, TypeError) as cause:
        raise _unknown(operation, device, cause) from None


def with_index(device: torch.device) -> torch.device:
    """The name of a tensor's device."""
    return torch.device(device.type, device.index or 0)


def usable(operation: str, device: Device) -> torch.device:
    """As `device_named`, having checked that this machine has the device."""
    name = device_named(operation, device)
    try:
        torch.empty(0, device=name)
    except (AssertionError, ImportError, RuntimeError) as cause:
        raise _unknown(operation, str(name), cause) from None
    return name


def distinct_devices(operation: str, devices: Iterable[Device]) -> list[torch.device]:
    """`usable` of each, which must all differ."""
    names = [usable(operation, device) for device in device_list(operation, devices)]
    for index, name in enumerate(names):
        if name in names[:index]:
            problem = (
                f"devices lists {name} twice. Name each once; several mirrors on the CPU are "
                "'cpu:0', 'cpu:1' and so on."
            )
            raise ValueError(explain(operation, problem))
    return names


def device_list(operation: str, devices: Any) -> list[Device]:
    found = list(devices) if isinstance(devices, Iterable) and not isinstance(devices, str) else []
    if not found:
        problem = f"devices is {devices!r}. Pass a list of one or more, such as ['cuda:0']."
        raise ValueError(explain(operation, problem))
    return found


def _unknown(operation: str, device: object, cause: Exception) -> ValueError:
    reason = str(cause).strip().partition("\n")[0].partition(". ")[0]
    problem = f"device {device!r} is unknown here ({reason}). Pass one such as 'cpu' or 'cuda:0'."
    return ValueError(explain(operation, problem))
