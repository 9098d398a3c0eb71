"""Buffers that no state dict holds, in a model that is built on the meta device.

`to_empty` would leave whatever lay in memory there, and no load would replace it. So one that has
values keeps them, and one that has none is refused if nothing has filled it by its first use. A
Hugging Face model knows its buffers' values, and is asked for them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final

import torch
from torch import Tensor, nn

from hvd._common import explain
from hvd.torch._patches import as_base_class, instances_in
from hvd.torch._sharding import COPIES

_BLANK: Final = 0xA5  # each byte of an unfilled buffer that cannot be NaN


def watch_unsaved_buffers(model: nn.Module) -> None:
    if not any(param.is_meta for param in model.parameters()):
        return
    _compute_buffers(model, None)
    for prefix, module in model.named_modules():
        names = {
            key: f"{prefix}.{key}".lstrip(".")
            for key, buffer in module._buffers.items()
            if key in module._non_persistent_buffers_set and type(buffer) is Tensor
        }
        for key in names:
            module.get_buffer(key).__class__ = _Unsaved
        if names:
            module.register_forward_pre_hook(_FirstUse(names))


@torch.no_grad()
def _compute_buffers(module: nn.Module, initialise: Callable[[nn.Module], object] | None) -> None:
    """By the `_init_weights` of the nearest model around them, which cannot harm a meta weight."""
    if hasattr(module, "base_model_prefix"):
        initialise = getattr(module, "_init_weights", None)
    unsaved = {key: module._buffers.get(key) for key in module._non_persistent_buffers_set}
    blank = {
        key: buffer for key, buffer in unsaved.items() if buffer is not None and buffer.is_meta
    }
    if initialise and blank and all(param.is_meta for param in module.parameters()):
        with torch.device("cpu"):
            for key, buffer in blank.items():
                module._buffers[key] = _blanked(torch.empty(buffer.shape, dtype=buffer.dtype))
            initialise(module)
    for child in module.children():
        _compute_buffers(child, initialise)


class _Unsaved(Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with as_base_class(list(instances_in([args, list(kwargs.values())], cls))):
            result = func(*args, **kwargs)
            if func is torch.empty_like and args:
                return _blanked(result) if args[0].is_meta else result.copy_(args[0])
        if getattr(func, "__name__", None) in {*COPIES, "__deepcopy__"} and type(args[0]) is cls:
            result.__class__ = cls
        return result


@dataclass
class _FirstUse:
    names: dict[str, str]  # by the module's own name for a buffer, the model's

    def __call__(self, module: nn.Module, _: object) -> None:
        for key, name in self.names.items():
            buffer = module._buffers.get(key)
            if buffer is not None and _is_blank(buffer):
                problem = (
                    f"nothing has filled the buffer {name}, which no state dict holds. After "
                    "to_empty, fill it, or build its module again off the meta device."
                )
                raise ValueError(explain(type(module).__name__, problem))
            if type(buffer) is _Unsaved:
                buffer.__class__ = Tensor  # type: ignore[assignment]
        hooks = module._forward_pre_hooks
        del hooks[next(number for number, hook in hooks.items() if hook is self)]


def _blanked(buffer: Tensor) -> Tensor:
    if buffer.is_floating_point() or buffer.is_complex():
        return buffer.fill_(math.nan)
    buffer.untyped_storage().fill_(_BLANK)  # type: ignore[attr-defined]
    return buffer


def _is_blank(buffer: Tensor) -> bool:
    if buffer.is_meta or not buffer.numel():
        return buffer.is_meta
    if buffer.is_floating_point() or buffer.is_complex():
        return bool(buffer.isnan().all())
    return bool(buffer.contiguous().view(-1).view(torch.uint8).eq(_BLANK).all())
