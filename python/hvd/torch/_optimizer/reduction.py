"""Reduces lists of gradients, for the optimizer, the parameter servers and Keras."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor

from hvd._collectives import start_sparse_allreduce
from hvd._common import ops
from hvd._compression import Compression
from hvd._process_set import ProcessSet, engine_of
from hvd.torch._sharding import slices

# The form of a rank's gradient. The ranks act on the union of theirs, which is dense if they mix.
ROWS: Final = 1
ELEMENTS: Final = 2
DENSE: Final = ROWS | ELEMENTS

# A smaller gradient costs more to slice than to reduce whole.
_LEAST_SCATTERED: Final = 1 << 14
_KEEP_ELEMENTS: Final = Compression.none, Compression.fp16, Compression.bf16
_count_users = getattr(torch._C, "_storage_Use_Count", None)  # older CPU builds lack both
_storage_of = getattr(torch._C, "_storage_address", None)

Wait = Callable[[], object]


@dataclass(frozen=True)
class Reduction:
    process_set: ProcessSet
    op: int
    prescale: float = 1.0
    postscale: float = 1.0
    compression: Any = Compression.none
    sparse_as_dense: bool = False

    def start(
        self,
        tensors: list[Tensor],
        name: str | None,
        scatter: bool = False,
        exclusive: bool = False,
    ) -> Wait:
        """Start to reduce dense tensors in place. With `scatter`, maybe only this rank's slices."""
        sent = tensors
        contexts: tuple[object, ...] = ()
        if self.compression is not Compression.none:
            compressed, contexts = zip(*map(self.compression.compress, tensors), strict=True)
            sent = list(compressed)
        arguments = name, self.op, self.prescale, self.postscale
        whole, waits = sent, list[Wait]()
        if scatter and (cut := self._scattered(sent)):
            waits.append(slices.reduce_own(list(cut.values()), *arguments, self.process_set))
            whole = [tensor for i, tensor in enumerate(sent) if i not in cut]
        if whole:
            engine = engine_of(self.process_set, "allreduce")
            exclusive &= not contexts
            waits.append(
                engine.submit("allreduce", whole, whole, *arguments, exclusive=exclusive).wait
            )

        def wait() -> None:
            for each in waits:
                each()
            for tensor, reduced, context in zip(tensors, sent, contexts, strict=False):
                if (result := self.compression.decompress(reduced, context)) is not tensor:
                    tensor.detach().copy_(result.detach())

        return wait

    def gather(self, tensors: list[Tensor], name: str) -> None:
        """Make whole what `start` has scattered."""
        cut = self._scattered(tensors).values()
        pairs = [(tensor, slices.own_slice(tensor, self.process_set)) for tensor in cut]
        slices.gather_into(pairs, name, self.process_set)

    def agree(self, grads: Sequence[Tensor | None], name: str | None) -> list[int]:
        """Each gradient's form on all ranks together; 0 if none has it."""
        own = np.array(forms_of(grads), np.uint8)
        both = [own & ROWS, own & ELEMENTS]
        engine_of(self.process_set, "allreduce").run("allreduce", both, both, name, ops.Max)
        return list((both[0] | both[1]).tolist())

    def run(
        self,
        grads: Sequence[Tensor | None],
        params: Sequence[Tensor],
        forms: Sequence[int],
        name: str | None,
        scatter: bool = False,
    ) -> list[Any]:
        """The reduced gradients, in the agreed `forms`, and in place where nothing shares them.

        A missing one counts as zeros, unless all are.

        Cost: one request, and one for each gradient that stays sparse.
        """
        results: list[Any] = [None] * len(grads)
        dense, sparse, waits = {}, {}, {}
        for i, (grad, param, form) in enumerate(zip(grads, params, forms, strict=True)):
            if form in (ROWS, ELEMENTS):
                sparse[i] = sparse_dim(param, form)
            if i in sparse and not self.sparse_as_dense:
                entries = zero_gradient(param, sparse[i]) if grad is None else grad.detach()
                arguments = name and f"{name}.{i}", self.op, 1.0, self.prescale * self.postscale
                waits[i] = start_sparse_allreduce(
                    entries, *arguments, self.process_set, joinable=True
                )
            elif form:
                dense[i] = zero_gradient(param) if grad is None else grad.to_dense()
        if dense:
            tensors = unshared(list(dense.values()))
            self.start(tensors, name, scatter and not sparse)()
            for i, tensor in zip(dense, tensors, strict=True):
                results[i] = tensor.to_sparse(sparse[i]) if i in sparse else tensor
        for i, wait in waits.items():
            results[i] = wait()
        return results

    def _scattered(self, tensors: list[Tensor]) -> dict[int, Tensor]:
        least = max(_LEAST_SCATTERED, len(self.process_set.ranks or ()))
        large = {i: tensor for i, tensor in enumerate(tensors) if tensor.numel() >= least}
        return large if self.compression in _KEEP_ELEMENTS else {}


def forms_of(grads: Sequence[Tensor | None]) -> list[int]:
    return [
        0 if grad is None else _sparse_form(grad) if grad.is_sparse else DENSE for grad in grads
    ]


def _sparse_form(grad: Tensor) -> int:
    return {grad.ndim: ELEMENTS, 1: ROWS}.get(grad.sparse_dim(), DENSE)


def sparse_dim(param: Tensor, form: int) -> int:
    return {ROWS: 1, ELEMENTS: param.ndim}.get(form, 0)


def zero_gradient(param: Tensor, sparse_dim: int = 0) -> Tensor:
    """A gradient of zeros: dense, or without entries if `sparse_dim` is given."""
    dtype = getattr(param, "grad_dtype", None) or param.dtype
    if not sparse_dim:
        return torch.zeros_like(param, dtype=dtype)
    indices = param.new_empty((sparse_dim, 0), dtype=torch.int64)
    values = param.new_empty((0, *param.shape[sparse_dim:]), dtype=dtype)
    return torch.sparse_coo_tensor(indices, values, param.shape, check_invariants=False)


def wide_norm(tensor: Tensor, order: float = 2) -> Tensor:
    """Of a dense or sparse tensor, in at least single precision."""
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    if not values.numel():
        return torch.zeros(())
    dtype = torch.promote_types(values.dtype, torch.float32)
    norm: Tensor = torch.linalg.vector_norm(values, order, dtype=dtype)
    return norm


def sharing_memory(tensors: list[Tensor]) -> set[int]:
    """The positions of those in whose storage another tensor lies."""
    if _count_users is None or _storage_of is None:
        return {i for i, tensor in enumerate(tensors) if tensor._is_view()}
    counts = map(_count_users, map(_storage_of, tensors))
    # A storage's Python object is a user too, so these are counted again, now that they have one.
    storages = {i: tensors[i].untyped_storage() for i, count in enumerate(counts) if count > 1}
    return {i for i, storage in storages.items() if _count_users(storage._cdata) > 2}


def unshared(tensors: list[Tensor]) -> list[Tensor]:
    """Autograd may leave in `.grad` a view of another gradient, or of what it has yet to read."""
    shared = sharing_memory(tensors) if _count_users and _storage_of else range(len(tensors))
    return [t.clone() if i in shared else t for i, t in enumerate(tensors)] if shared else tensors
