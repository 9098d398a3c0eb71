"""Finds out which blocks compute the same when they are split, so that no plan is taken on trust.

The model runs once on a few tokens, with a stand-in for each parallel layer that gives random
features. Each block then runs again in its split form, and must hand its layers this rank's part
of what they got before; and so must the model with all that passed. No large matrix is multiplied
and no rank waits for another, so the trial is quick at any size.
"""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping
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
    inputs = {key: value[:1].to(model.device) for key, value in model.dummy_inputs.items()}
    if hasattr(model.config.get_text_config(), "use_cache"):
        inputs["use_cache"] = False  # or a block's second run would find its first one's keys
    trial, whole_model = _Trial(model), partial(model, **inputs)
    with trial.standing_in(), torch.random.fork_rng(devices=[]):
        with ExitStack() as hooks:
            for block in blocks:
                root, hook = model.get_submodule(block.root), partial(trial.try_block, block)
                hooks.enter_context(root.register_forward_hook(hook, with_kwargs=True))
            trial.run(whole_model)
        passed = [block for block in blocks if trial.verdicts.get(block.root)]
        # A block may hand its own heads on to another, as T5's do their position bias.
        if not trial.agrees(passed, whole_model):
            passed = []
    if trial.read_directly:
        name = trial.read_directly[0]
        problem = (
            f"{type(model).__name__} computes with the weight of {name} itself, and would take a "
            f"shard for the whole. Pass extra_plan={{{wildcarded(name)!r}: None}}."
        )
        raise ValueError(explain("from_pretrained", problem))
    return {block.root for block in passed}


class _Trial:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._inputs: list[tuple[object, Tensor]] = []  # in the order of the calls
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

    def try_block(self, block: Block, root: nn.Module, args: Any, kwargs: Any, _: Any) -> None:
        if block.root not in self.verdicts:
            self.verdicts[block.root] = self.agrees([block], partial(root.forward, *args, **kwargs))

    def agrees(self, blocks: list[Block], call: Callable[[], object]) -> bool:
        """Whether the `call` computes the same with these blocks split."""
        gathered = self.run(call)
        for block in blocks:
            block.set_form(self._model, split=True)
        split = self.run(call)
        expected = [(layer, _as_given(layer, input)) for layer, input in gathered]
        for block in blocks:
            block.set_form(self._model, split=False)
        return len(split) == len(expected) and all(
            a is b and _are_close(x, y) for (a, x), (b, y) in zip(split, expected, strict=True)
        )

    def run(self, call: Callable[[], object]) -> list[tuple[object, Tensor]]:
        """What the layers were given, and then the first result, unless the `call` fails."""
        self._inputs = []
        seen = self._inputs  # a hook within the call may start another run
        with suppress(Exception):  # as for shapes that do not fit, or for want of an image
            result = call()
            values = list(result.values()) if isinstance(result, Mapping) else result
            seen.append((None, next(instances_in(values, Tensor)).clone()))
        return seen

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
