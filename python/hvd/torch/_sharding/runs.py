"""Small slices that an elementwise optimizer steps as one flat tensor, a *run*.

On a CPU torch's optimizers make a dozen calls for each tensor, which for a small one take far
longer than the arithmetic. A run pays them once, for a copy of its slices and their state each way.
Between steps each parameter has state of its own, since a pickle of a view holds all of its base.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Final

import torch
from torch import Tensor

from hvd.torch._sharding.packs import joined

Entry = dict[str, Any]  # one parameter's state
# What it holds beside tensors. In older releases of torch, some optimizers count in Python.
PLAIN: Final = int, float, type(None)

# The optimizer's passes over a longer run leave the cache. Shorter runs take more calls.
_RUN_BYTES: Final = 1 << 20


def alike(slices: Mapping[Tensor, Tensor], state: Mapping[Tensor, Entry]) -> list[list[Tensor]]:
    """Among parameters of one group, those that can form a run: their counters must be equal."""
    kinds: dict[object, list[Tensor]] = defaultdict(list)
    sizes: dict[object, int] = defaultdict(int)
    for param, own in slices.items():
        traits = [(key, _trait(value, own)) for key, value in state.get(param, {}).items()]
        kind = own.dtype, param.grad.dtype, frozenset(traits)  # type: ignore[union-attr]
        kinds[kind, sizes[kind] // _RUN_BYTES].append(param)
        sizes[kind] += own.nbytes
    return [params for params in kinds.values() if len(params) > 1]


def _trait(value: object, own: Tensor) -> object:
    """What must be equal for values to be joined. One of an unknown form equals no other."""
    if isinstance(value, Tensor) and value.is_cpu and value.shape in ((), own.shape):
        return value.dtype, None if value.ndim else value.item()
    return value if isinstance(value, PLAIN) else object()


class Run:
    """Parameters that are `alike`, with their slices and where those lie in them."""

    def __init__(self, params: list[Tensor], slices: list[Tensor], spans: list[slice]) -> None:
        self.params = params
        self._slices = slices
        self._spans = spans
        self._lengths = list(map(len, slices))

    def joined(self, state: Mapping[Tensor, Entry]) -> tuple[Tensor, Tensor, Entry]:
        """Copies of the slices, of their gradients and of their state."""
        grads: list[Any] = [param.grad for param in self.params]
        own_grads = [
            # One view costs half as much as two.
            grad.as_strided((length,), (1,), grad.storage_offset() + span.start)
            if grad.layout is torch.strided and grad.is_contiguous()
            else grad.to_dense().flatten()[span]
            for grad, span, length in zip(grads, self._spans, self._lengths, strict=True)
        ]
        entries = [state.get(param, {}) for param in self.params]
        merged = dict(entries[0])
        for key, value in merged.items():
            if isinstance(value, Tensor):
                merged[key] = joined([e[key] for e in entries]) if value.ndim else value.clone()
        return joined(self._slices), joined(own_grads), merged

    def split(
        self, flat: Tensor, merged: Entry, state: Mapping[Tensor, Entry]
    ) -> Iterable[tuple[Tensor, Entry]]:
        """Write a stepped run back in place. Returns the entries that `state` may yet lack."""
        torch.split_with_sizes_copy(flat, self._lengths, out=self._slices)
        entries = [state.get(param, {}) for param in self.params]
        is_new = bool(merged) and not entries[0]
        for key, value in merged.items():
            held: list[Any] = [entry.get(key) for entry in entries]
            if not isinstance(value, Tensor):
                for entry in entries:
                    entry[key] = value
            elif held[0] is None:
                parts = value.split(self._lengths) if value.ndim else [value] * len(entries)
                for entry, part in zip(entries, parts, strict=True):
                    entry[key] = part.clone()
            elif value.ndim:
                torch.split_with_sizes_copy(value, self._lengths, out=held)
            else:
                torch._foreach_copy_(held, [value] * len(held))
        return zip(self.params, entries, strict=True) if is_new else ()
