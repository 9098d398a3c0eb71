"""Where hvd reaches into torch, for want of a public hook. Tests notice if torch changes."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch._guards import TracingContext
from torch.utils._python_dispatch import _disable_current_modes

T = TypeVar("T")

GradScaler: Any = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def accumulates() -> bool:
    """In a parameter's hook: whether this is `backward`, and not `torch.autograd.grad`."""
    internals: Any = torch._C
    try:
        internals._will_engine_execute_node(internals._current_autograd_node())
    except RuntimeError:  # which the second raises for any leaf
        return False
    return True


def is_compiling() -> bool:
    """Whether torch.compile is looking at the program's tensors, and not running it."""
    return getattr(TracingContext, "try_get", TracingContext.get)() is not None  # since torch 2.2


def untraced(function: Callable[..., T], *args: object) -> T:
    with _disable_current_modes():
        return function(*args)


def instances_in(value: object, kind: type[T]) -> Iterator[T]:
    """At any depth of lists and tuples."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from instances_in(item, kind)


class as_base_class:
    """Within this, tensors whose class was swapped have the one from before."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._swapped = [(tensor, type(tensor)) for tensor in tensors]

    def __enter__(self) -> None:
        for tensor, kind in self._swapped:
            tensor.__class__ = kind.__bases__[0]

    def __exit__(self, *_: object) -> None:
        for tensor, kind in self._swapped:
            tensor.__class__ = kind


def count_as_plain(*kinds: type) -> None:
    """Have torch's fast paths, which go by a tensor's exact class, take these subclasses too."""
    importlib.import_module("torch.optim.optimizer")._foreach_supported_types.extend(kinds)
    install()  # which imports dynamo: the import below is circular unless that comes first
    with suppress(ModuleNotFoundError):
        runtime: Any = importlib.import_module("torch._functorch._aot_autograd.runtime_wrappers")
        if hasattr(runtime, "HANDLED_TYPES"):  # only some releases check a compiled graph's inputs
            runtime.HANDLED_TYPES += kinds


def wrap(owner: object, name: str, replacement: Callable[..., Any]) -> None:
    """Have a method call `replacement`, with what it was before as the first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, method)


def replace_everywhere(replacements: Mapping[Any, Any]) -> None:
    """Replace functions in every loaded module, since a program may have imported them by name."""
    by_id = {id(old): new for old, new in replacements.items()}
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # which loads no lazy module
            names |= {key: by_id[id(old)] for key, old in list(names.items()) if id(old) in by_id}


@functools.cache
def install() -> None:
    """Make the two adjustments to torch itself that a distributed optimizer needs."""
    wrap(GradScaler, "_unscale_grads_", _unscale_reduced)
    _exempt_from_compilation()


def _unscale_reduced(unscale: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Let GradScaler see reduced gradients, even on a rank that has run no pass.

    The scaler checks for infinities before it calls the optimizer, and offers no hook there. So
    the one method in which it reads the gradients is wrapped. Other optimizers pass through.
    Shards and tables wrap it too, each only once a program has one, to share an overflow.
    """
    run = functools.partial(unscale, scaler, optimizer, *args, **kwargs)
    around = getattr(optimizer, "_around_unscaling", None)
    return run() if around is None else around(run)


def _exempt_from_compilation() -> None:
    """Keep torch.compile out of hvd's code, which a compiled `backward()` reaches through hooks.

    Unlike `torch.compiler.disable`, this costs nothing per call.
    """
    from torch import _dynamo  # slow to import, but torch's optimizers have done so

    rules = getattr(_dynamo, "skipfiles", None) or _dynamo.trace_rules  # renamed in torch 2.3
    rules.add("hvd")
