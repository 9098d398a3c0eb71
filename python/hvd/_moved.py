"""The migration of pickles, which name the module where a class or function lay at their release.

Users unpickle their own files, so there is no `find_class` to override. The import system is the
only hook, and it asks here last.

Classes that `torch.load` may be told to trust must not move at all, since it compares their names.
Under `hvd`, they lie in `_process_set`, `_sparse`, `_compression`, `torch._group`,
`torch._placement`, `torch._sharding`, `torch.elastic._references`, `_keras.progress`,
`train._history` and `train._checkpoint.errors`, and are the layers, styles, hooks and tables of
`parallel`.
"""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# For each module that stored files name, the one that has its names.
_MOVED = {
    "hvd._allreduce": "hvd._collectives",
    "hvd._basics": "hvd._compat",
    "hvd._data": "hvd._compat",
    "hvd._handles": "hvd._collectives",
    "hvd._keras.callbacks": "hvd._keras.api",
    "hvd._keras.collectives": "hvd._keras.api",
    "hvd._keras.loading": "hvd._keras.api",
    "hvd._keras.schedules": "hvd._keras.api",
    "hvd._lifecycle": "hvd._runtime",
    "hvd._movement": "hvd._collectives",
    "hvd._objects": "hvd._collectives",
    "hvd._optimizer": "hvd._gradients",
    "hvd._probes": "hvd._runtime",
    "hvd._reducescatter": "hvd._collectives",
    "hvd._registry": "hvd._runtime",
    "hvd._timeline": "hvd._runtime",
    "hvd._util": "hvd._compat",
    "hvd._variables": "hvd._collectives",
    "hvd._world": "hvd._runtime",
    "hvd.elastic._commit": "hvd.elastic._commits",
    "hvd.elastic._folder": "hvd.elastic._commits",
    "hvd.keras._optimizers": "hvd._keras.api",
    "hvd.tensorflow._movement": "hvd.tensorflow._ops",
    "hvd.tensorflow._optimizer": "hvd.tensorflow._training",
    "hvd.tensorflow._reductions": "hvd.tensorflow._ops",
    "hvd.tensorflow._tape": "hvd.tensorflow._training",
    "hvd.torch._options": "hvd.torch._optimizer",
    "hvd.train._epoch": "hvd.train._loop",
    "hvd.train._fit": "hvd.train._loop",
    "hvd.train._manager": "hvd.train._store",
    "hvd.train._mirrors": "hvd.train._store.mirrors",
    "hvd.train._servers": "hvd.train._store",
}


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        names = vars(importlib.import_module(_MOVED[module.__name__]))
        vars(module).update({name: value for name, value in names.items() if callable(value)})


sys.meta_path.append(_Finder())
