"""Checks that the optimizers which the ranks step together belong to the same model.

Where two optimizers use the same names, the order in which they were built tells them apart. If
that differs between ranks, one model's gradients are reduced with another's. Swapping two models
that are equal in weights and settings is the same as swapping their data, so no check can see it.
"""

import contextlib
import weakref
from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from hvd import _collectives, _runtime
from hvd._arrays import adapter_of
from hvd._process_set import ProcessSet
from hvd.torch._checksum import checksums, digest
from hvd.torch._optimizer.options import OPERATION, bad_argument
from hvd.torch._sharding import parameters_of, placement_of

_SETTING = int, float, tuple, Tensor  # the text of other objects may hold an address

_pairings: "weakref.WeakSet[Pairing]" = weakref.WeakSet()


class _Report(NamedTuple):
    rank: int
    given_names: int  # a digest, as are the next two
    request_names: int
    weights: int


class Pairing:
    """One optimizer's part in the check."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._checked_in: object = None  # a world's token
        _pairings.add(self)

    def check(self, names: Collection[str], process_set: ProcessSet) -> None:
        """Raise on all members if their request `names` stand for different models.

        Cost, the first time only: a pass over the weights and a small allgather. If the ranks'
        weights differ, a pass over those of all optimizers and a second allgather.
        """
        world = _runtime.current_world()
        if not names or world is None or self._checked_in == world.token:
            return
        request = f"{min(names)}.pairing"
        given = sorted(name.partition("#")[0] for name in names)
        own = _Report(_runtime.rank(), digest(given), digest(sorted(names)), self._fingerprint())
        first, *others = _collectives.gather_objects(own, request, process_set, joinable=True)
        for other in others:
            if (
                other.given_names == first.given_names
                and other.request_names != first.request_names
            ):
                raise _mixed(first, other)
        # Weights may also differ because the broadcast is yet to come. It is a mistake only if each
        # of two ranks has the other's model under another optimizer.
        if any(other.weights != first.weights for other in others):
            held = {pairing._fingerprint() for pairing in list(_pairings)}
            firsts, *rest = _collectives.gather_objects(held, request, process_set, joinable=True)
            for other, theirs in zip(others, rest, strict=True):
                if other.weights in firsts - {first.weights} and first.weights in theirs:
                    raise _mixed(first, other)
        self._checked_in = world.token

    def _fingerprint(self) -> int:
        """A digest of the optimizer's kind, its settings and its whole parameters."""
        optimizer = self._optimizer()
        if optimizer is None:
            return 0
        parts = [type(optimizer).__name__]
        for group in optimizer.param_groups:
            parts += [f"{k}={v}" for k, v in group.items() if isinstance(v, _SETTING)]
        for param in parameters_of(optimizer):
            # Another optimizer's parameters may have been offloaded.
            with contextlib.suppress(TypeError, ValueError, RuntimeError):
                if placement_of(param) is None:
                    values = adapter_of(OPERATION, param).buffer(OPERATION, param, written=False)
                    parts.append(repr(checksums([values])))
        return digest(sorted(parts))


def repeat_checks() -> None:
    """After a join, during which only some ranks may have made theirs."""
    for pairing in list(_pairings):
        pairing._checked_in = None


def _mixed(one: _Report, other: _Report) -> Exception:
    return bad_argument(
        f"ranks {one.rank} and {other.rank} built their optimizers in different orders, so two "
        "models' gradients were mixed. This step has changed no weight. Build them in one order, "
        "or name them apart, as with model.named_parameters(prefix='critic')."
    )
