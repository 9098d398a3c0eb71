"""What data hands on from one pass to the next: its generators, and its persistent workers."""

import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader

from hvd._common import explain
from hvd.train._checkpoint import randomness
from hvd.train._loop.parts import held_by, parts_of


class DataState:
    """Of the batches that `find` saw last, and of the `function` that gives them, if any.

    Checkpoints list the `generators_in` the batches, and name the others by path and type. A path
    starts at "function" or at a part's number, as in "1.transform.rng.Random".
    """

    def __init__(self, name: str, function: object, is_saved: bool) -> None:
        self._name, self._function, self._is_saved = name, function, is_saved
        self._listed: list[torch.Generator] = []
        self._named: dict[str, Any] = {}
        self._loaders: list[weakref.ref[DataLoader[Any]]] = []  # with persistent workers
        self._restarted: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()
        self._lost: set[str] = set()  # the generators that a warning has named

    def find(self, batches: object) -> None:
        """Again after reading `batches`, which may make their generators only then."""
        if not self._is_saved:
            return
        parts = parts_of(batches)
        roots = {str(index): part for index, part in enumerate(parts)}
        loaders = {id(part): part for part in parts if isinstance(part, DataLoader)}
        listed = {f"{index}.generator" for index in roots}
        self._listed, self._named = _generators_of(parts), {}
        for path, value in held_by(roots | {"function": self._function}):
            kind = type(value)
            if issubclass(kind, DataLoader):
                loaders[id(value)] = value
            elif kind in randomness.GENERATOR_TYPES and not (
                kind is torch.Generator and path in listed
            ):
                self._named[f"{path}.{kind.__name__}"] = value
        self._loaders = [weakref.ref(each) for each in loaders.values() if each.persistent_workers]

    def generators(self) -> dict[str, Any]:
        states: dict[str, Any] = {"generators": [each.get_state() for each in self._listed]}
        if named := {name: randomness.get_state(each) for name, each in self._named.items()}:
            states["named"] = randomness.pack(named)
        return states

    def set_generators(self, states: dict[str, Any]) -> None:
        for generator, saved in zip(self._listed, states["generators"], strict=False):
            generator.set_state(saved)
        lost = set()
        for name, saved in randomness.unpack(states.get("named")).items():
            try:
                randomness.set_state(self._named[name], saved)
            except (KeyError, TypeError, ValueError, RuntimeError):  # gone, or of another kind
                lost.add(f"`{'.'.join(name.split('.')[1:-1])}`")
        if names := ", ".join(sorted(lost - self._lost)):
            self._lost |= lost
            problem = (
                f"the checkpoint has the generator {names} of {self._name}, which is now missing "
                "or of another kind. The run goes on, but may repeat an earlier epoch's order or "
                "augmentation. Make the same kind of generator in __init__."
            )
            warnings.warn(explain("fit", problem), stacklevel=1)

    def lacks_generators(self, states: dict[str, Any]) -> bool:
        missing = randomness.unpack(states.get("named")).keys() - self._named.keys()
        return bool(missing) or len(states["generators"]) > len(self._listed)

    def capture(self) -> dict[str, Any]:
        loaders = [loader() for loader in self._loaders]
        workers = [loader is not None and loader._iterator is not None for loader in loaders]
        return self.generators() | {"workers": workers}

    def restore(self, batches: object, state: dict[str, Any]) -> None:
        self.find(batches)
        self.set_workers(state["workers"])
        self.find(batches)  # starting them has begun a pass
        self.set_generators(state)

    def set_workers(self, running: Iterable[bool]) -> None:
        """A pass that has to start them draws their seed first, and so shuffles otherwise."""
        for reference, runs in zip(self._loaders, running, strict=False):
            if (loader := reference()) is None:
                continue
            if not runs:
                loader._iterator = None
            elif loader._iterator is None:
                with randomness.preserved(generators_in(loader)):
                    iter(loader)
                self._restarted.add(loader)

    def report_workers(self) -> None:
        """Before a pass. Their generators lie in other processes, which torch cannot ask."""
        loaders: list[Any] = [loader() for loader in self._loaders]
        if any(each in self._restarted and each._iterator is not None for each in loaders):
            self._restarted.clear()
            problem = (
                f"the persistent workers of {self._name} have started anew, without their random "
                "state. If they draw random numbers, the run differs from an uninterrupted one, "
                "and may repeat earlier augmentation. To resume exactly, pass "
                "persistent_workers=False."
            )
            warnings.warn(explain("fit", problem), stacklevel=1)


def generators_in(source: object) -> list[torch.Generator]:
    """The `generator` of each loader and sampler that does not use torch's global one."""
    return _generators_of(parts_of(source))


def _generators_of(parts: list[Any]) -> list[torch.Generator]:
    found = [getattr(part, "generator", None) for part in parts]
    return [generator for generator in found if isinstance(generator, torch.Generator)]
