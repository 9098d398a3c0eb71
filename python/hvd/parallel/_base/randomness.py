"""Random numbers as in one process: alike on shared activations, and unrelated on split ones.

The members of a group keep torch's generators in step. An operation on a split activation draws
from a stream of this rank's own, which depends on nothing but the generator's state. So whatever
restores that state, as activation checkpointing and a resumed run do, repeats the masks.

A member with another seed only borrows the first one's state, until its backward pass. So the data
that it draws between steps stays its own.
"""

import functools
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Final

import torch
from torch import Tensor
from torch.utils import checkpoint

from hvd import _runtime
from hvd.torch._patches import as_base_class, count_as_plain, instances_in, replace_everywhere
from hvd.torch._sharding import Group

_DRAWING: Final = frozenset(
    {"dropout", "dropout_", "dropout1d", "dropout2d", "dropout3d", "native_dropout"}
    | {"alpha_dropout", "feature_alpha_dropout", "scaled_dot_product_attention"}
    | {"bernoulli", "bernoulli_", "exponential_", "normal", "normal_", "uniform_"}
    | {"rand_like", "randint_like", "randn_like", "gumbel_softmax", "multinomial", "rrelu"}
)
# Their results are no activations: they are gradients, or what a collective is about to fill.
_UNMARKED: Final = frozenset({"grad", "empty_like", "new_empty"})

_is_compiling = getattr(torch.compiler, "is_compiling", lambda: False)  # since torch 2.3

_set_aside: dict[tuple[int, ...], dict[torch.Generator, Tensor]] = {}  # by the group's ranks


class SplitActivation(Tensor):
    """In training, what a column layer keeps to this rank, and all that is computed from it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", None)
        if _is_compiling() and name not in _DRAWING and name not in _UNMARKED:
            # Slower than what follows, but torch.compile can trace it.
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        given = list(instances_in([args, list(kwargs.values())], Tensor))
        split = [tensor for tensor in given if type(tensor) is cls]
        with as_base_class(split):
            if name in _DRAWING:
                with _own_stream(split[0].device):
                    result = func(*args, **kwargs)
            else:
                result = func(*args, **kwargs)
        for tensor in () if name in _UNMARKED else instances_in(result, Tensor):
            # `shared.type_as(split)` may return `shared` itself.
            if type(tensor) is Tensor and not any(tensor is other for other in given):
                tensor.__class__ = cls
        return result

    def __coerce_same_metadata_as_tangent__(self, _: object, kind: type | None = None) -> Tensor:
        """A compiled graph's backward pass expects a plain gradient."""
        return as_plain(self)


def as_split(tensor: Tensor) -> Tensor:
    """Mark `tensor` itself."""
    if type(tensor) is Tensor:
        tensor.__class__ = SplitActivation
    return tensor


def as_plain(tensor: Tensor) -> Tensor:
    """`tensor`, or if it is marked an alias that is not."""
    return tensor.as_subclass(Tensor) if type(tensor) is SplitActivation else tensor


@functools.cache
def guard_activations() -> None:
    """Mark a recomputation's split inputs again, which offloading or nesting brings back plain."""
    count_as_plain(SplitActivation)
    run = checkpoint.checkpoint

    @functools.wraps(run)
    def run_marked(function: Any, *args: Any, **kwargs: Any) -> Any:
        split = [index for index, arg in enumerate(args) if type(arg) is SplitActivation]

        def marking(*args: Any, **kwargs: Any) -> Any:
            for index in split:
                as_split(args[index])
            return function(*args, **kwargs)

        return run(marking if split else function, *args, **kwargs)

    replace_everywhere({run: run_marked})


def generators_for(device: torch.device) -> list[torch.Generator]:
    """The host's, then the device's if it is a GPU, which has not been run."""
    own = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *own]


def digest(generator: torch.Generator, start: int) -> int:
    """32 bits of its state, which differ for each `start`."""
    return zlib.crc32(generator.get_state().numpy().data, start)


def borrow(group: Group, generators: list[torch.Generator], states: list[Tensor]) -> None:
    for generator, state in zip(generators, states, strict=False):
        if not torch.equal(own := generator.get_state(), state):
            _set_aside.setdefault(group.ranks, {})[generator] = own
            generator.set_state(state)


def giving_back(output: Tensor, group: Group) -> Tensor:
    """A layer's `output`, whose backward pass undoes any `borrow` that led to it."""
    if group.ranks in _set_aside and (output.grad_fn or not torch.is_grad_enabled()):
        own = _set_aside.pop(group.ranks)

        def give_back(_: object) -> None:
            while own:
                torch.Generator.set_state(*own.popitem())

        if output.grad_fn:
            output.grad_fn.register_prehook(give_back)
    return output


@contextmanager
def _own_stream(device: torch.device) -> Iterator[None]:
    """However much the block draws, the generator advances by one number; or not, if nothing."""
    generator = generators_for(device)[-1]
    shared = generator.get_state()
    generator.manual_seed(digest(generator, _runtime.rank()))
    fresh = generator.get_state()
    try:
        yield
    finally:
        has_drawn = not torch.equal(generator.get_state(), fresh)
        generator.set_state(shared)
        if has_drawn:
            torch.rand((), generator=generator, device=device)
