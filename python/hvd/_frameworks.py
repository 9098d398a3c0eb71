"""The one table of frameworks, and the only way by which a layer loads one above it.

hvd's code for a framework is loaded when a caller brings that framework's object, so `import hvd`
imports none of them.
"""

import importlib
import sys
from typing import Any, Literal

Part = Literal[
    "adapter",  # ADAPTER, the `_arrays.Adapter` for its arrays
    "front end",  # DistributedOptimizer
    "variables",  # as `_collectives.variables.Variables` describes
    "gradients",  # around_join(run), if it keeps gradients in flight between calls
    "keras backend",  # what `_keras` needs to run on it
]

_KERAS: dict[Part, str] = {"front end": "hvd.keras", "variables": "hvd._keras.variables"}

# By the name under which each is imported. Keras comes first: a layer may be torch's module too.
FRAMEWORKS: dict[str, dict[Part, str]] = {
    "keras": _KERAS,
    "tf_keras": _KERAS,
    "tensorflow": {
        "front end": "hvd.tensorflow",
        "variables": "hvd._keras.variables",
        "keras backend": "hvd.tensorflow._keras_backend",
    },
    "torch": {
        "adapter": "hvd._arrays.torch",
        "front end": "hvd.torch",
        "variables": "hvd.torch._variables",
        "gradients": "hvd.torch._optimizer",
        "keras backend": "hvd.torch._keras_backend",
    },
    "cupy": {"adapter": "hvd._arrays.cupy"},
}


def having(part: Part) -> list[str]:
    return [framework for framework, parts in FRAMEWORKS.items() if part in parts]


def load(part: Part, framework: str) -> Any:
    return importlib.import_module(FRAMEWORKS[framework][part])


def load_for(part: Part, value: object) -> Any:
    """The part of the framework that defines the class of `value` or a base of it; or None."""
    packages = {base.__module__.partition(".")[0] for base in type(value).__mro__}
    return next((load(part, name) for name in having(part) if name in packages), None)


def loaded(part: Part) -> list[Any]:
    """That part of each framework for which something has loaded it already."""
    return [module for name in having(part) if (module := sys.modules.get(FRAMEWORKS[name][part]))]


def has_front_end_loaded(framework: str) -> bool:
    return FRAMEWORKS[framework]["front end"] in sys.modules


def load_in_use(part: Part) -> list[Any]:
    """That part, once, of each framework that the program has imported."""
    return list(dict.fromkeys(load(part, name) for name in having(part) if sys.modules.get(name)))
