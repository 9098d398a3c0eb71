"""TorchState, and the handlers that save, restore and broadcast its values in place.

Horovod has both in this module, and pickled states name them here.
"""

import copy
import functools
import io
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

import cloudpickle
import torch
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_flatten

from hvd import _collectives
from hvd._process_set import global_process_set
from hvd.elastic import ObjectState, State
from hvd.torch._checksum import joint_checksum
from hvd.torch._optimizer import drop_gradients
from hvd.torch._sharding import all_shards, broadcast_onto, first_gpu, parameters_of, sharding_of
from hvd.torch.elastic import _sampler_values, _samplers, _shards
from hvd.torch.elastic._followers import Followers
from hvd.torch.elastic._references import References
from hvd.torch.elastic.sampler import ElasticSampler
from hvd.torch.functions import broadcast_optimizer_state, broadcast_parameters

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
    """Saves, restores and syncs one value of a `TorchState`. See `set_handler_registry`.

    A commit holds the handler's attributes other than `value`, which must pickle. When a job
    resumes, they are put back and then `restore` is called.
    """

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
        """Copy the value's state dict."""
        self.snapshot = copy.deepcopy(self.value.state_dict())

    def restore(self) -> None:
        """Load the saved state dict."""
        # An optimizer adopts the tensors that it is given, and would go on to change the snapshot.
        self.value.load_state_dict(copy.deepcopy(self.snapshot))

    def sync(self) -> None:
        """Load rank 0's state dict."""
        own = self.value.state_dict()
        self.value.load_state_dict(broadcast_onto(first_gpu(tree_flatten(own)[0]), own, 0))


class ModelStateHandler(_StateDictHandler):
    """The handler of a `torch.nn.Module`."""

    def restore(self) -> None:
        """Load the saved state dict."""
        self.value.load_state_dict(self.snapshot)

    def sync(self) -> None:
        """Broadcast rank 0's parameters, buffers and extra state."""
        entries = self.value.state_dict()
        # What `get_extra_state` returns need not be a tensor, nor the module's own.
        extras = {key: entries.pop(key) for key in list(entries) if key.endswith("_extra_state")}
        broadcast_parameters(entries, root_rank=0)
        if extras:
            gpu = first_gpu(tree_flatten([extras, *entries.values()])[0])
            self.value.load_state_dict(broadcast_onto(gpu, extras, 0), strict=False)


class OptimizerStateHandler(_StateDictHandler):
    """The handler of a `torch.optim.Optimizer`."""

    def sync(self) -> None:
        """Broadcast rank 0's optimizer state."""
        broadcast_optimizer_state(self.value, root_rank=0)


class SamplerStateHandler(_StateDictHandler):
    """The handler of an `ElasticSampler`."""


_Registry = list[tuple[type, type[StateHandler]]]

_registry: _Registry = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]


def get_handler_registry() -> _Registry:
    """Return the pairs of a type and its handler class. A value gets the first that fits."""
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


class TorchState(ObjectState):
    """An elastic state for PyTorch, with an attribute for `model`, `optimizer` and each keyword.

    A value that has a handler, or `state_dict` and `load_state_dict`, is restored in place. Any
    other is replaced, so read it through the state. It must pickle, and its references to values of
    the first kind, or to their parameters, stay references. Tensors that were on a GPU are loaded
    onto the model's GPU, or else the current one. torch's `DistributedSampler` keeps its rank's
    share, and takes only the epoch and the seed. `sync` refuses a subclass of it, and a loader that
    has one.

    The schedulers of its optimizers, and any `GradScaler`, are committed and restored too if they
    exist when `run` is called. That includes a scheduler's settings.

    A commit gathers parallel layers, sharded tables and sharded optimizer state, so that any number
    of ranks can resume. It raises ValueError if one of those trains outside the state, or if a
    value that is not a module holds copies of shards, such as an average of the weights.
    """

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        self._handlers: dict[str, StateHandler] = {}
        super().__init__(model=model, optimizer=optimizer, **kwargs)

    def save(self) -> None:
        """Take a snapshot of every value, in memory."""
        for handler in self._handlers.values():
            handler.save()
        self._followers.save()
        super().save()

    def restore(self) -> None:
        """Return every value to its snapshot."""
        for handler in self._handlers.values():
            handler.restore()
        self._followers.restore()
        super().restore()

    def sync(self) -> None:
        """Give every rank the values of rank 0."""
        with _collectives.all_or_none("sync"):
            _sampler_values.check(self._saved_state)
            if all_shards():
                others = [h for h in self._handlers.values() if type(h) is _StateDictHandler]
                values = self._saved_state, [handler.value.state_dict() for handler in others]
                _shards.check_none_split(self._references().tensors_in(values, cloudpickle))
        for handler in self._handlers.values():
            handler.sync()
        self._followers.sync()
        super().sync()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_handlers", ()):
            self._handlers[name].set_value(value)
        elif name in vars(self).get("_saved_state", ()) and (handler := _handler_for(value)):
            self._handlers[name] = handler
            del self._saved_state[name]
        super().__setattr__(name, value)

    @functools.cached_property
    def _followers(self) -> Followers:
        return Followers()

    def _enter(self, describe: Callable[[], Any]) -> None:
        self._followers.find(self._handled(), describe)
        self._memberships = self._optimizers_memberships()

    def _obstacle(self) -> str | None:
        for name, is_member in self._optimizers_memberships().items():
            if is_member != self._memberships.get(name, is_member):
                return f"the process has entered or left the process set of {name!r}"
        return super()._obstacle()

    def _optimizers_memberships(self) -> dict[str, bool]:
        return {name: value.process_set.included() for name, value in self._on_subsets().items()}

    def _on_subsets(self) -> dict[str, Any]:
        """The optimizers that reduce among only some of the ranks."""
        return {
            name: value
            for name, value in _models_and_optimizers(self).items()
            if isinstance(value, torch.optim.Optimizer)
            and getattr(value, "process_set", global_process_set) is not global_process_set
        }

    def _checksums(self) -> list[int]:
        apart = {id(p) for each in self._on_subsets().values() for p in parameters_of(each)}
        shared = {
            id(param): param
            for value in _models_and_optimizers(self).values()
            for param in _parameters(value)
            if param.requires_grad and id(param) not in apart and not is_lazy(param)
        }
        return [joint_checksum(shared.values())]

    def _handled(self) -> dict[str, Any]:
        return {name: handler.value for name, handler in self._handlers.items()}

    def _rates(self) -> list[float]:
        return [
            float(group["lr"])
            for value in _restored_in_place(self).values()
            if isinstance(value, torch.optim.Optimizer)
            and getattr(value, "process_set", None) is global_process_set
            for group in value.param_groups
            if group.get("lr") is not None
        ]

    def _save_and_watch(self) -> None:
        for handler in self._handlers.values():
            if isinstance(handler, OptimizerStateHandler) and (cut := sharding_of(handler.value)):
                cut.consolidate(handler.value)
        super()._save_and_watch()

    def _is_empty(self) -> bool:
        return not self._handlers and super()._is_empty()

    def _broadcast(self, values: dict[str, Any]) -> Any:
        is_root, stream = self._rank() == 0, io.BytesIO()
        with _collectives.all_or_none("sync"):
            if is_root:
                self._pickle(values, stream, cloudpickle)
        data = self._bcast_object(stream.getvalue())
        if is_root:
            return values
        return _sampler_values.keep_own(values, self._unpickle(io.BytesIO(data)))

    def _export(self) -> dict[str, Any]:
        contents = super()._export()
        snapshots = {
            name: {key: item for key, item in vars(handler).items() if item is not handler.value}
            for name, handler in self._handlers.items()
        }
        known, placements = _models_and_optimizers(self), []
        for name, value in known.items():
            placements += _shards.placements_in(value)
            snapshots[name]["snapshot"] = _shards.whole(name, value, snapshots[name]["snapshot"])
        if placements:
            rest = contents, [snapshots[name] for name in snapshots if name not in known]
            _shards.check_no_copies(self._references().tensors_in(rest, cloudpickle), placements)
        return contents | {
            "handlers": snapshots,
            "followers": self._followers.export(self._handled()),
        }

    def _import(self, contents: dict[str, Any]) -> None:
        snapshots = contents.get("handlers", {})
        self._check_same_names(snapshots, self._handlers)
        own = self._saved_state
        super()._import(contents)
        _sampler_values.keep_own(own, self._saved_state)
        self._followers.adopt(contents.get("followers"), self._handled())
        for name, value in _models_and_optimizers(self).items():
            snapshots[name]["snapshot"] = _shards.own_part(value, snapshots[name]["snapshot"])
            # Those of a step that failed would be added to the next.
            drop_gradients(_parameters(value))
        for name, snapshot in snapshots.items():
            vars(self._handlers[name]).update(snapshot)

    def _pickle(self, contents: dict[str, Any], file: BinaryIO, module: Any) -> None:
        self._references().dump(contents, file, module)

    def _unpickle(self, file: BinaryIO) -> Any:
        return self._references().load(file)

    def _unpickle_on_trial(self, file: BinaryIO) -> None:
        self._references().load(file, on_trial=True)

    def _references(self) -> References:
        return References(_restored_in_place(self))


def _parameters(value: Any) -> Iterable[torch.Tensor]:
    return value.parameters() if isinstance(value, torch.nn.Module) else parameters_of(value)


def _restored_in_place(state: State) -> dict[str, Any]:
    """The values whose snapshots are known to be copies of their state dicts."""
    handlers = state._handlers if isinstance(state, TorchState) else {}
    return {
        name: handler.value
        for name, handler in handlers.items()
        if type(handler).save is _StateDictHandler.save
    }


def _models_and_optimizers(state: State) -> dict[str, Any]:
    kinds = torch.nn.Module, torch.optim.Optimizer
    return {k: value for k, value in _restored_in_place(state).items() if isinstance(value, kinds)}


_samplers.install()
State._finders.append(lambda state: _shards.outside([*_models_and_optimizers(state).values()]))
