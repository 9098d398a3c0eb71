"""Broadcasting all of a program's state at once."""

import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hvd import _requests, _tensorflow_state, _world
from hvd._arrays import find_kind
from hvd._process_set import engine_of, global_process_set

_registered: list[object] = []
_optimizers: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def register_variables(*variables: object) -> None:
    """Name what `broadcast_global_variables` covers: any nests of arrays, modules and optimizers.

    Containers are read at the broadcast, so they may be filled later.
    """
    # An iterator, such as `model.parameters()`, can be read only once.
    _registered.extend(list(v) if isinstance(v, Iterator) else v for v in variables)


def register_optimizer(optimizer: object) -> None:
    """Have a DistributedOptimizer covered for as long as it lives."""
    _optimizers[id(optimizer)] = optimizer


def broadcast_global_variables(root_rank: int = 0, variables: object = None) -> Any:
    """Overwrite `variables`, any nest of arrays, modules and optimizers, with the root's.

    By default: all that was passed to `register_variables` or to a DistributedOptimizer, and
    the global variables of a TensorFlow v1 graph. For such a graph, the result is the op to run.
    """
    operation = "broadcast_global_variables"
    engine_of(global_process_set, operation)
    if variables is None:
        variables = _default_variables(operation)
    arrays: dict[int, object] = {}
    owners: dict[int, Any] = {}
    of_tensorflow = []
    for leaf in _leaves(operation, variables):
        if _tensorflow_state.is_state(leaf):  # first, since a Keras layer may be a torch module too
            of_tensorflow.append(leaf)
        else:
            (owners if _is_torch_state(leaf) else arrays)[id(leaf)] = leaf
    if "hvd.parallel" in sys.modules:  # or else no tensor is a shard
        from hvd.torch._broadcast import broadcast_shards

        arrays = {id(array): array for array in broadcast_shards(arrays.values(), root_rank)}
    _requests.broadcast(
        arrays.values(), root_rank, operation, global_process_set, in_place=True, blocking=True
    ).result()
    if owners:
        from hvd.torch._variables import broadcast_state

        broadcast_state(owners.values(), root_rank)
    return _tensorflow_state.broadcast(of_tensorflow, root_rank)


def _default_variables(operation: str) -> list[object]:
    named = [*_registered, *_tensorflow_state.global_variables()]
    optimizers = list(_optimizers.values())
    if not named and not optimizers:
        problem = (
            "there is nothing to broadcast. Pass variables=, or call register_variables or "
            "DistributedOptimizer first."
        )
        raise ValueError(_world.explain(operation, problem))
    if not named and any(map(_tensorflow_state.hides_its_model, optimizers)):
        problem = (
            "a Keras optimizer knows the model's weights only after its first step. Pass the model "
            "as variables=, or to register_variables."
        )
        raise ValueError(_world.explain(operation, problem))
    return [*named, *optimizers]


def _is_torch_state(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module | torch.optim.Optimizer)


def _leaves(operation: str, nest: object) -> Iterator[object]:
    if nest is None:
        return
    if _is_torch_state(nest) or find_kind(nest) is not None or _tensorflow_state.is_state(nest):
        yield nest
    elif isinstance(nest, Mapping):
        # Ranks may have filled a dictionary in different orders.
        for key in sorted(nest, key=repr):
            yield from _leaves(operation, nest[key])
    elif isinstance(nest, Iterable) and not isinstance(nest, str | bytes | set | frozenset):
        for item in nest:
            yield from _leaves(operation, item)
    else:
        problem = (
            f"got a {type(nest).__qualname__}. Pass arrays, modules and optimizers, in lists, "
            "tuples and dictionaries; other objects go through broadcast_object."
        )
        raise TypeError(_world.explain(operation, problem))
