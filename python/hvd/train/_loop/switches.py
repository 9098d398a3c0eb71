"""Which parameters are frozen, and which modules are in eval mode. A callback may change either."""

from collections.abc import Iterator, Mapping

from torch import nn

from hvd.train._checkpoint import Names


class Switches:
    """Only changes are saved, so what a script sets before it calls `fit` again takes effect."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._untouched = self._read()

    def changes(self) -> dict[str, bool]:
        now = self._read()
        return {name: value for name, value in now.items() if self._untouched.get(name) != value}

    def restore(self, changes: Mapping[str, bool]) -> None:
        for name, owner, attribute in self._each():
            if name in changes:
                setattr(owner, attribute, changes[name])
                self._untouched.pop(name, None)

    def _read(self) -> dict[str, bool]:
        return {name: getattr(owner, attribute) for name, owner, attribute in self._each()}

    def _each(self) -> Iterator[tuple[str, object, str]]:
        names = Names(self._model)
        for path, module in self._model.named_modules():
            yield names.module(path), module, "training"
        for name, param in self._model.named_parameters():
            yield names.plain(name), param, "requires_grad"
