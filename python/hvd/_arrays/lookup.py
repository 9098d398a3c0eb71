"""From an array to the adapter of its library."""

from hvd import _core, _frameworks
from hvd._arrays.adapter import Adapter
from hvd._arrays.numpy import NumPyAdapter, ScalarAdapter
from hvd._common import explain

_adapters: dict[type, Adapter] = {}


def find_adapter(value: object) -> Adapter | None:
    """The adapter for `value`, or None if it is no array or scalar."""
    if type(value) not in _adapters:
        candidates: list[Adapter] = [NumPyAdapter(), ScalarAdapter()]
        if library := _frameworks.load_for("adapter", value):
            candidates.append(library.ADAPTER)
        found = next((adapter for adapter in candidates if isinstance(value, adapter.types)), None)
        if found is None:
            return None
        _adapters[type(value)] = found
    return _adapters[type(value)]


def adapter_of(operation: str, value: object) -> Adapter:
    """The adapter for `value`, which `operation` was given as its tensor."""
    adapter = _adapters.get(type(value)) or find_adapter(value)
    if adapter is None:
        problem = (
            f"got a {type(value).__qualname__}. Pass a NumPy array, a CuPy array, a torch tensor "
            "or a number; other objects go through broadcast_object or allgather_object."
        )
        raise TypeError(explain(operation, problem))
    return adapter


_core.find_adapters_with(adapter_of)
