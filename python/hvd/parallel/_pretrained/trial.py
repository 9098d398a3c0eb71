"""Finds out which blocks compute the same when they are split, so that no plan is taken on trust.

The model runs once on a few tokens, with a stand-in for each parallel layer that gives random
features. Each block then runs again in its split form, and must hand its layers this rank's part
of what they got before. No matrix is multiplied and no rank waits for another, so the trial is
quick at any size, and does not depend on the weights' values.
"""

import math
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Final, NoReturn
from unittest import mock

import torch
from torch import Tensor, nn

from hvd._common import explain
from hvd.parallel._layer import ParallelLayer
from hvd.parallel._linear import ColumnParallelLinear, ParallelLinear, RowParallelLinear
from hvd.parallel._pretrained.blocks import Block
from hvd.parallel._pretrained.deferred import Deferred
from hvd.parallel._pretrained.plans import wildcarded
from hvd.torch._patches import instances_in

# As a part of a tensor's norm. It is above bfloat16's rounding, and far below a misplaced head.
_TOLERANCE: Final = 0.02


@torch.no_grad()
def splittable(model: Any, blocks: list[Block]) -> set[str]:
    """The roots of the blocks that pass on this rank. One that the tokens never reach does not."""
    trial = _Trial(model)
    with trial.standing_in(), ExitStack() as hooks, torch.random.fork_rng(devices=[]):
        for block in blocks:
            root, hook = model.get_submodule(block.root), partial(trial.compare_forms, block)
            hooks.enter_context(root.register_forward_hook(hook, with_kwargs=True))
        with suppress(Exception):  # as for want of an image
            inputs = {key: value[:1].to(model.device) for key, value in model.dummy_inputs.items()}
            model(**inputs, use_cache=False)
    if trial.read_directly:
        name = trial.read_directly[0]
        problem = (
            f"{type(model).__name__} computes with the weight of {name} itself, and would take a "
            f"shard for the whole. Pass extra_plan={{{wildcarded(name)!r}: None}}."
        )
        raise ValueError(explain("from_pretrained", problem))
    return {root for root, has_passed in trial.verdicts.items() if has_passed}


class _Trial:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._inputs: list[tuple[ParallelLayer, Tensor]] = []  # in the order of the calls
        self.verdicts: dict[str, bool] = {}
        self.read_directly: list[str] = []

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        with ExitStack() as undo:
            for name, layer in self._model.named_modules():
                if isinstance(layer, ParallelLayer):
                    real, refuse = layer.weight, partial(self._refuse, name)
                    weight = Deferred(refuse, real.shape, real.dtype, real.device)
                    forward = partial(self._random_output, layer)
                    undo.enter_context(mock.patch.dict(layer._parameters, weight=weight))
                    undo.enter_context(mock.patch.dict(vars(layer), forward=forward))
            yield

    def compare_forms(self, block: Block, root: nn.Module, args: Any, kwargs: Any, _: Any) -> None:
        if block.root in self.verdicts:
            return
        self.verdicts[block.root] = False
        try:
            gathered = self._run(root, args, kwargs)
            block.set_form(self._model, split=True)
            split = self._run(root, args, kwargs)
            expected = [(layer, _as_given(layer, input)) for layer, input in gathered]
            self.verdicts[block.root] = len(split) == len(expected) and all(
                a is b and _are_close(x, y) for (a, x), (b, y) in zip(split, expected, strict=True)
            )
        except (RuntimeError, ValueError, IndexError):  # shapes that do not fit
            pass
        finally:
            block.set_form(self._model, split=False)

    def _run(self, root: nn.Module, args: Any, kwargs: Any) -> list[tuple[object, Tensor]]:
        """What the layers were given, and last the block's own output."""
        self._inputs = []
        output = next(instances_in(root.forward(*args, **kwargs), Tensor), torch.empty(0))
        return [*self._inputs, (root, output.clone())]

    def _random_output(self, layer: Any, input: Tensor) -> Tensor:
        """The same at every call. The features grow, so that a part's norm is not the whole's."""
        self._inputs.append((layer, input.clone()))
        if isinstance(layer, ParallelLinear):
            shape = (*input.shape[:-1], layer.out_features)
        else:
            shape = (*input.shape, layer.embedding_dim)
        seed = torch.Generator().manual_seed(zlib.crc32(layer._label().encode()))
        values = torch.randn(shape, generator=seed, device="cpu")
        values *= torch.linspace(0.5, 1.5, shape[-1], device="cpu")
        if isinstance(layer, ColumnParallelLinear) and not layer.gather_out:
            values = layer._own_part(values, values.ndim - 1)
        return values.to(layer.weight.device, layer.weight.dtype)

    def _refuse(self, name: str, _: object) -> NoReturn:
        self.read_directly.append(name)
        raise LookupError(name)


def _as_given(layer: object, input: Tensor) -> Tensor:
    """What `layer` must get in its present form, if it got `input` in the gathered one."""
    if isinstance(layer, RowParallelLinear) and layer.input_is_parallel:
        return layer._own_part(input, input.ndim - 1)
    return input


def _are_close(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    error, size = (found.double() - expected.double()).norm(), expected.double().norm()
    return math.isfinite(size) and bool(error <= _TOLERANCE * size)
