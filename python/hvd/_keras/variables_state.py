"""What the states of TensorFlow and Keras have in common. Imports neither."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from hvd._common import explain
from hvd.elastic import ObjectState


class VariablesState(ObjectState):
    """An ObjectState that also keeps the values of a framework's variables, as NumPy arrays."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._snapshot = self._read()

    def save(self) -> None:
        """Remember the variables' values and the other attributes, in memory."""
        self._snapshot = self._read()
        super().save()

    def restore(self) -> None:
        """Return to the values that were last saved."""
        self._write(self._snapshot)
        super().restore()

    def sync(self) -> None:
        """Give every rank the values of rank 0, except for those of local variables."""
        self._snapshot = self._bcast_object(self._read() if self._rank() == 0 else None)
        if self._rank() != 0:
            self._adopt_snapshot()
        super().sync()

    def _read(self) -> Any:
        raise NotImplementedError

    def _write(self, snapshot: Any) -> None:
        raise NotImplementedError

    def _shared_values(self) -> Iterable[Any]:
        """Those of the variables that training keeps alike on all ranks."""
        raise NotImplementedError

    def _checksums(self) -> list[int]:
        crcs = [zlib.crc32(value.tobytes()) for value in self._shared_values()]
        return [zlib.crc32(repr(crcs).encode())]

    def _adopt_snapshot(self) -> None:
        """Take over rank 0's values."""
        self._write(self._snapshot)

    def _check_shapes(self, what: str, variables: Sequence[Any], values: Sequence[Any]) -> None:
        self._check_count(what, "variables", variables, values)
        for variable, value in zip(variables, values, strict=True):
            if not _fits(variable, value):
                shape = f"shape {tuple(variable.shape)} for {variable.name}"
                raise self._misfit(f"{what} has {shape}, but {value.shape} was saved")

    def _check_count(self, what: str, parts: str, own: Sequence[Any], saved: Sequence[Any]) -> None:
        if len(own) != len(saved):
            raise self._misfit(f"{what} has {len(own)} {parts}, but the saved one had {len(saved)}")

    def _misfit(self, difference: str) -> ValueError:
        problem = f"{difference}. Build it in full before training starts."
        return ValueError(explain(type(self).__qualname__, problem))

    def _export(self) -> dict[str, Any]:
        return super()._export() | {"variables": self._snapshot}

    def _exported_otherwise(self) -> set[str]:
        return super()._exported_otherwise() | {"_snapshot"}

    def _import(self, contents: dict[str, Any]) -> None:
        super()._import(contents)
        self._snapshot = contents["variables"]


def _fits(variable: Any, value: Any) -> bool:
    is_compatible = getattr(variable.shape, "is_compatible_with", None)  # it may be left open
    return bool(is_compatible(value.shape) if is_compatible else variable.shape == value.shape)
