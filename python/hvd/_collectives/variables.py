"""Broadcasting all of a program's state at once."""

import gc
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from hvd import _frameworks
from hvd._arrays import find_adapter
from hvd._collectives.together import require_same
from hvd._common import explain
from hvd._process_set import engine_of, global_process_set
from hvd.exceptions import MismatchError


class Variables(Protocol):
    """A framework's part in this: a module that `_frameworks` names."""

    def is_state(self, value: object) -> bool:
        """Whether `value` is a variable, or a module, layer or optimizer that holds some."""

    def is_optimizer(self, value: object) -> bool: ...

    def global_variables(self) -> list[Any]:
        """Those that the framework itself keeps a list of."""

    def hides_its_model(self, optimizer: object) -> bool:
        """Whether this is an optimizer that has yet to be told which variables it trains."""

    def broadcast(self, owners: Sequence[Any], root_rank: int) -> Any:
        """Overwrite the variables of `owners` with the root's. In a graph, return that op."""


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

    By default it covers all that was passed to `register_variables` or to a `DistributedOptimizer`,
    and the global variables of a TensorFlow v1 graph. If that is nothing, it raises `ValueError`.
    In a v1 graph, it returns the op to run.
    """
    operation = "broadcast_global_variables"
    engine = engine_of(global_process_set, operation)
    if variables is None:
        variables = _default_variables(operation)
    leaves = {id(leaf): leaf for leaf in _leaves(operation, variables)}.values()
    require_same(
        operation, "the number of arrays, modules and optimizers", len(leaves), error=MismatchError
    )
    by_framework: dict[Variables | None, list[object]] = {}
    for leaf in leaves:
        by_framework.setdefault(_framework_of(leaf), []).append(leaf)
    arrays = by_framework.pop(None, [])
    engine.run("broadcast", arrays, arrays, operation, root=root_rank)
    graph_ops = [key.broadcast(owners, root_rank) for key, owners in by_framework.items() if key]
    return next((op for op in graph_ops if op is not None), None)


def _default_variables(operation: str) -> list[object]:
    frameworks: list[Variables] = _frameworks.load_in_use("variables")
    named = [*_registered, *(v for framework in frameworks for v in framework.global_variables())]
    gc.collect()  # or a dropped optimizer may linger, and on only some ranks
    optimizers = list(_optimizers.values())
    if not named and not optimizers:
        problem = (
            "there is nothing to broadcast. Pass variables=, or call register_variables or "
            "DistributedOptimizer first."
        )
        raise ValueError(explain(operation, problem))
    if not named and any(f.hides_its_model(o) for f in frameworks for o in optimizers):
        problem = (
            "a Keras optimizer knows the model's weights only after its first step. Pass the model "
            "as variables=, or to register_variables."
        )
        raise ValueError(explain(operation, problem))
    return [*named, *optimizers]


def _framework_of(value: object) -> Variables | None:
    framework: Variables | None = _frameworks.load_for("variables", value)
    return framework if framework and framework.is_state(value) else None


def _leaves(operation: str, nest: object) -> Iterator[object]:
    if nest is None:
        return
    if find_adapter(nest) or _framework_of(nest):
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
        raise TypeError(explain(operation, problem))
