"""A call's tensors, beside the buffers that the core reads and writes for them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hvd import _core
from hvd._arrays import adapter_of, gpu
from hvd._common import explain

# An output's shape, given its input's. None stands for the same.
OutputShape = Callable[[Sequence[int]], Sequence[int] | None]


def same_shape(shape: Sequence[int]) -> None:
    return None


class Operands:
    """`inputs` and `targets` are for the core. Without `output_shape`, it allocates the results.

    A fault that other ranks may not share is not raised here, which would leave them waiting. It
    takes the buffers' place, as a refusal, and the request fails on every rank.
    """

    __slots__ = ("_buffers", "_given", "_in_place", "_outputs", "adapters", "inputs", "targets")
    inputs: object
    targets: object

    def __init__(
        self,
        operation: str,
        tensors: Iterable[Any],
        output_shape: OutputShape | None = None,
        *,
        in_place: bool = False,
        grouped: bool = False,
    ) -> None:
        self._given = given = list(tensors)
        self._in_place = in_place
        self.adapters = adapters = [adapter_of(operation, tensor) for tensor in given]
        try:
            self._buffers = self._outputs = buffers = [
                adapter.buffer(operation, tensor, written=in_place)
                for adapter, tensor in zip(adapters, given, strict=True)
            ]
            self.inputs = self.targets = self._exported(buffers)
            if output_shape is not None and not in_place:
                self._outputs = [
                    adapter.empty(buffer, output_shape(buffer.shape))
                    for adapter, buffer in zip(adapters, buffers, strict=True)
                ]
                self.targets = self._exported(self._outputs)
        except Exception as error:
            self.inputs = self.targets = _refusal_for(operation, error)
        if grouped and gpu.in_use:
            self._refuse_mixed_devices(operation)

    def results(self) -> list[Any]:
        parts = zip(self.adapters, self._outputs, self._given, strict=True)
        if self._in_place:
            return [adapter.write_back(output, given) for adapter, output, given in parts]
        return [adapter.result(output, given) for adapter, output, given in parts]

    def gathered(self, request: _core.Request) -> list[Any]:
        """`results`, from the memory that the core allocated for `request`."""
        self._outputs = []
        parts = zip(self.adapters, self._buffers, request.take_gathered(), strict=True)
        for adapter, buffer, (memory, rows) in parts:
            shape = (rows, *buffer.shape[1:])
            if isinstance(memory, _core.GpuMemory):
                # A copy, because a library tracks the streams of its own allocations only.
                output = adapter.empty(buffer, shape)
                memory.move_to(adapter.exported(output))
            else:
                output = adapter.adopt(memory, buffer, shape)
            self._outputs.append(output)
        return self.results()

    def _exported(self, buffers: Sequence[Any]) -> list[object]:
        return [
            adapter.exported(buffer) for adapter, buffer in zip(self.adapters, buffers, strict=True)
        ]

    def _refuse_mixed_devices(self, operation: str) -> None:
        devices = [
            adapter.device_of(t) for adapter, t in zip(self.adapters, self._given, strict=True)
        ]
        for index, device in enumerate(devices):
            if device != devices[0]:
                problem = (
                    f"tensor 0 of the group is on {devices[0]} and tensor {index} on {device}. "
                    "Make one group for each device."
                )
                self.inputs = self.targets = explain(operation, problem)
                return


def _refusal_for(operation: str, error: Exception) -> str:
    """What the ranks are told if `error` is a GPU's lack of memory. Any other is raised again."""
    if type(error).__name__ != "OutOfMemoryError":  # in torch and in CuPy
        raise error
    problem = f"the GPU is out of memory. Free some, or work in place on contiguous data. {error}"
    return explain(operation, problem)
