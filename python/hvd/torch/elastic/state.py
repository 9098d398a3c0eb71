"""TorchState, and the handlers that save, restore and broadcast its values in place."""

import copy
from collections.abc import Iterable
from typing import Any, BinaryIO

import torch

from hvd._common import explain
from hvd.elastic import ObjectState
from hvd.torch._sharding import parameters_of, placement_of, sharding_of
from hvd.torch.elastic.sampler import ElasticSampler
from hvd.torch.functions import broadcast_object, broadcast_optimizer_state, broadcast_parameters

__all__ = [
    "ModelStateHandler",
    "OptimizerStateHandler",
    "SamplerStateHandler",
    "StateHandler",
    "TorchState",
    "get_handler_registry",
    "set_handler_registry",
]


class StateHandler:
    """Looks after one value of a TorchState. A commit holds its attributes other than `value`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        """Take a snapshot of the value."""
        raise NotImplementedError(f"{type(self).__qualname__} must define save().")

    def restore(self) -> None:
        """Return the value to its snapshot."""
        raise NotImplementedError(f"{type(self).__qualname__} must define restore().")

    def sync(self) -> None:
        """Make the value what it is on rank 0."""
        raise NotImplementedError(f"{type(self).__qualname__} must define sync().")

    def set_value(self, value: Any) -> None:
        """Look after `value` instead, and save it."""
        self.value = value
        self.save()


class _StateDictHandler(StateHandler):
    """For anything with `state_dict` and `load_state_dict`, such as a scheduler or a GradScaler."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.snapshot = copy.deepcopy(value.state_dict())

    def save(self) -> None:
        self.snapshot = copy.deepcopy(self.value.state_dict())

    def restore(self) -> None:
        # An optimizer adopts the tensors that it is given, and would go on to change the snapshot.
        self.value.load_state_dict(copy.deepcopy(self.snapshot))

    def sync(self) -> None:
        self.value.load_state_dict(broadcast_object(self.value.state_dict()))


class ModelStateHandler(_StateDictHandler):
    """For a Module."""

    def restore(self) -> None:
        self.value.load_state_dict(self.snapshot)

    def sync(self) -> None:
        entries = self.value.state_dict()
        # What `get_extra_state` returns need not be a tensor, nor the module's own.
        extras = {key: entries.pop(key) for key in list(entries) if key.endswith("_extra_state")}
        broadcast_parameters(entries, root_rank=0)
        if extras:
            self.value.load_state_dict(broadcast_object(extras), strict=False)


class OptimizerStateHandler(_StateDictHandler):
    """For an Optimizer."""

    def sync(self) -> None:
        broadcast_optimizer_state(self.value, root_rank=0)


class SamplerStateHandler(_StateDictHandler):
    """For an ElasticSampler."""


_Registry = list[tuple[type, type[StateHandler]]]

_registry: _Registry = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]


def get_handler_registry() -> _Registry:
    """Pairs of a type and its handler class. A value gets the first that fits."""
    return _registry


def set_handler_registry(registry: Iterable[tuple[type, type[StateHandler]]]) -> None:
    """Replace the registry, for the states that are built from now on."""
    global _registry
    _registry = list(registry)


def _handler_for(value: Any) -> StateHandler | None:
    for kind, handler in _registry:
        if isinstance(value, kind):
            return handler(value)
    methods = (getattr(type(value), name, None) for name in ("state_dict", "load_state_dict"))
    return _StateDictHandler(value) if all(map(callable, methods)) else None


def _holds_shards(value: object) -> bool:
    """Whether it is a model or an optimizer with tensors of which this rank has only a part."""
    tensors: list[torch.Tensor] = []
    if isinstance(value, torch.nn.Module):
        tensors = [*value.parameters(), *value.buffers()]
    elif isinstance(value, torch.optim.Optimizer):
        tensors = [*parameters_of(value)]
    return any(placement.group.size > 1 for placement in filter(None, map(placement_of, tensors)))


class TorchState(ObjectState):
    """An ObjectState in which values with a handler or a `state_dict` are restored in place."""

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        self._handlers: dict[str, StateHandler] = {}
        super().__init__(model=model, optimizer=optimizer, **kwargs)

    def save(self) -> None:
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        for handler in self._handlers.values():
            handler.sync()
        super().sync()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_handlers", ()):
            self._handlers[name].set_value(value)
        elif name in vars(self).get("_saved_state", ()) and (handler := _handler_for(value)):
            self._handlers[name] = handler
            del self._saved_state[name]
        super().__setattr__(name, value)

    def _save_and_watch(self) -> None:
        for handler in self._handlers.values():
            if isinstance(handler, OptimizerStateHandler) and (cut := sharding_of(handler.value)):
                cut.consolidate(handler.value)
        super()._save_and_watch()

    def _export(self) -> dict[str, Any]:
        for name, handler in self._handlers.items():
            if isinstance(handler, _StateDictHandler) and _holds_shards(handler.value):
                problem = (
                    f"{name!r} is split among the ranks, and a commit would hold only one rank's "
                    "part. Leave it out of the state, and save it with hvd.train.save_checkpoint."
                )
                raise ValueError(explain("commit", problem))
        snapshots = {
            name: {key: item for key, item in vars(handler).items() if item is not handler.value}
            for name, handler in self._handlers.items()
        }
        return super()._export() | {"handlers": snapshots}

    def _import(self, contents: dict[str, Any]) -> None:
        self._check_same_names(contents["handlers"], self._handlers)
        super()._import(contents)
        for name, snapshot in contents["handlers"].items():
            vars(self._handlers[name]).update(snapshot)

    def _pickle(self, contents: dict[str, Any], file: BinaryIO, module: Any) -> None:
        torch.save(contents, file, pickle_module=module)

    def _unpickle(self, file: BinaryIO) -> Any:
        return torch.load(file, map_location=_on_own_device, weights_only=False)


def _on_own_device(storage: Any, location: str) -> Any:
    """A commit names the GPU of the rank that wrote it."""
    return storage.cuda() if location.startswith("cuda") and torch.cuda.is_available() else storage
