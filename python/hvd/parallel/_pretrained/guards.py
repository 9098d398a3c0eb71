"""Methods of transformers' models that would go wrong on a split one. Others keep their ways."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from hvd import _collectives
from hvd._common import explain
from hvd.parallel._base import generators_for
from hvd.parallel._full_state import groups_of
from hvd.parallel._pretrained.saving import save_pretrained
from hvd.torch._patches import wrap


@functools.cache
def guard_transformers() -> None:
    from transformers import GenerationMixin, PreTrainedModel

    wrap(GenerationMixin, "generate", _generate)
    wrap(PreTrainedModel, "save_pretrained", _save)
    wrap(PreTrainedModel, "resize_token_embeddings", _resize)


def _generate(generate: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """The members must sample the same tokens, so they borrow the first one's random state."""
    groups = groups_of(model.parameters())
    if not groups:
        return generate(model, *args, **kwargs)
    group, generators = groups[0], generators_for(model.device)
    own = [generator.get_state() for generator in generators]
    for generator, state in zip(generators, own, strict=True):
        name, first = "hvd.parallel.generate", group.ranks[0]
        generator.set_state(_collectives.broadcast(state, first, name, group.process_set))
    try:
        return generate(model, *args, **kwargs)
    finally:
        for generator, state in zip(generators, own, strict=True) if group.index else ():
            generator.set_state(state)


def _save(save: Callable[..., None], model: nn.Module, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(save).bind(model, *args, **kwargs).arguments
    if given.pop("state_dict", None) is not None or not groups_of(model.parameters()):
        return save(model, *args, **kwargs)
    options = given.pop("kwargs", {})
    return save_pretrained(given.pop("self"), given.pop("save_directory"), **given, **options)


def _resize(resize: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if groups_of(param for end in ends if end is not None for param in end.parameters()):
        problem = (
            "the vocabulary is split. Resize the plain model and save it first, or leave the "
            "embedding and the output layer out of the plan."
        )
        raise ValueError(explain("resize_token_embeddings", problem))
    return resize(model, *args, **kwargs)
