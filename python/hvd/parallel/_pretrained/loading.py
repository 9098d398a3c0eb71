"""`from_pretrained`: transformers builds a plain model of deferred tensors, and hvd splits that."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Final
from unittest import mock

import torch
from torch import Tensor, nn

from hvd import _collectives, _runtime
from hvd._collectives import all_or_none
from hvd._common import explain
from hvd._process_set import ProcessSet, global_process_set
from hvd.parallel._base import building
from hvd.parallel._conversion import Conversion
from hvd.parallel._pretrained import files
from hvd.parallel._pretrained.deferred import Deferred
from hvd.parallel._pretrained.guards import guard_transformers
from hvd.parallel._pretrained.plans import Plan, Planned, planned, wildcarded
from hvd.parallel._pretrained.trial import splittable
from hvd.torch._sharding import Placement

_OPERATION: Final = "from_pretrained"
_CHANNEL: Final = "hvd.parallel.from_pretrained"
# Those of transformers' options that say where to find a model's files.
_HUB_OPTIONS: Final = frozenset(
    {"cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"}
)
_REFUSED_OPTIONS: Final = {
    "device_map": "Pass device.",
    "tp_plan": "Pass plan or extra_plan, or neither.",
    "tp_size": "Pass tensor_parallel.",
    "distributed_config": "Pass tensor_parallel.",
    "quantization_config": "Quantized layers cannot be split. Pass a dtype.",
    "output_loading_info": "Leave it out.",
}


def from_pretrained(
    folder_or_name: str | os.PathLike[str],
    tensor_parallel: int | None = None,
    *,
    model_class: Any = None,
    plan: Plan | None = None,
    extra_plan: Plan | None = None,
    device: torch.device | str = "cpu",
    process_set: ProcessSet | None = None,
    **options: Any,
) -> Any:
    """Load a transformers model, split over groups of `tensor_parallel` ranks; by default over all.

    All ranks call this, or the members of `process_set`, which is then the group. Each reads only
    its shards and the tensors that stay whole, and holds at most 1.3 times its share and one
    tensor. Weights that no file holds, such as a new head, are the first rank's everywhere.

    `model_class`, such as `AutoModelForSequenceClassification`, is by default the one that saved
    the model. Its `from_pretrained` gets the `options`, such as `dtype` and `revision`. `device`
    takes the place of `device_map`.

    `plan` replaces the model's own `tp_plan`, and `extra_plan` overrides some of its entries. Both
    map names, as in `parallelize`, to:

    - `"colwise"` or `"rowwise"`: the first layers and the last of a block, such as an attention or
      an MLP. A block whose split form fails a trial gathers its activations, with a warning.
    - `"packed_colwise"` or `"qkv_colwise"`: a column layer that fuses two, or three, projections of
      one width.
    - `"colwise_gather_output"` or `"rowwise_split_input"`: a layer that takes and gives whole
      activations.
    - `"embedding_rowwise"`: an embedding, split by vocabulary.
    - None: the layer stays whole, and so do those tied to it.
    - A `ColumnSplit`, `RowSplit`, `VocabSplit` or `HeadSplit`, which is applied without a trial.

    A planned layer raises `ValueError` if it has a `forward` of its own, or if the model uses its
    weight directly. With more ranks than key heads, the key and value layers gather their outputs;
    with more ranks than query heads, the attention does.
    """
    among, device = process_set or global_process_set, torch.device(device)
    with building(_OPERATION, tensor_parallel, process_set) as (group, _):
        pass  # so that a bad number is refused before any download
    with all_or_none(_OPERATION, among) as same:
        model, fresh = _plain_model(os.fspath(folder_or_name), model_class, options)
        is_split = group.size > 1
        wanted = planned(model, group, plan, extra_plan) if is_split else Planned({}, [], [])
        conversion = Conversion(model, wanted.styles, group)
        same |= {"the class": type(model).__name__, "the new weights": fresh, **conversion.facts}
    for key in fresh:  # such as a new head, which each rank has drawn for itself
        tensor = model.get_parameter_or_buffer(key).detach()
        _collectives.broadcast_(tensor, (among.ranks or [0])[0], _CHANNEL, among)
    with all_or_none(_OPERATION, among):
        conversion.apply(partial(_shard, device))
        _read_whole(model, device)
        passed = splittable(model, wanted.blocks) if is_split else set()
    passed.intersection_update(*_collectives.allgather_object(passed, _CHANNEL, among))
    for block in wanted.blocks:
        block.set_form(model, split=block.root in passed)
    if among.rank() == 0:
        _warn(wanted.unknown, "stay whole, as hvd lacks their style")
        gathered = [block.root for block in wanted.blocks if block.root not in passed]
        _warn(gathered, "gather their activations, which is right but slower")
    guard_transformers()
    return model


def _plain_model(name: str, model_class: Any, options: dict[str, Any]) -> tuple[Any, list[str]]:
    """With the names of the weights that no file holds."""
    from transformers.utils import find_adapter_config_file

    for option in options.keys() & _REFUSED_OPTIONS:
        problem = f"{option} is {options[option]!r}. {_REFUSED_OPTIONS[option]}"
        raise ValueError(explain(_OPERATION, problem))
    where = {option: options[option] for option in _HUB_OPTIONS if option in options}
    if find_adapter_config_file(name, **where):
        problem = (
            f"{name} holds an adapter. Load its base model here, and pass that and this name to "
            "PeftModel.from_pretrained."
        )
        raise ValueError(explain(_OPERATION, problem))
    model_class = model_class or _saved_class(name, options.get("trust_remote_code"), where)
    with mock.patch("transformers.modeling_utils.safe_open", files.DeferringFile), _one_bar():
        model, report = model_class.from_pretrained(name, output_loading_info=True, **options)
    return model, sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})


def _saved_class(name: str, trust: bool | None, where: dict[str, Any]) -> Any:
    """For a class that is not transformers' own, the Auto class of the same task."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust, **where)
    (saved, *_) = config.architectures or [""]
    own = getattr(transformers, saved, None)
    if getattr(own, "config_class", None) is type(config):
        return own
    task = re.search(r"For[A-Z]\w*|(?=Model$)", saved.replace("LMHeadModel", "ForCausalLM"))
    if task and (auto := getattr(transformers, f"AutoModel{task[0]}", None)):
        return auto
    problem = (
        f"the config of {name} gives the class as {saved or None!r}. Pass a model_class, such as "
        "AutoModelForCausalLM."
    )
    raise ValueError(explain(_OPERATION, problem))


@contextmanager
def _one_bar() -> Iterator[None]:
    from transformers.utils import logging

    with ExitStack() as undo:
        if _runtime.rank() and logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            undo.callback(logging.enable_progress_bar)
        yield


def _shard(device: torch.device, full: Tensor, placement: Placement) -> Tensor:
    if isinstance(full, Deferred):
        return full.shard(placement, device)
    return placement.take(full).to(device)


def _read_whole(model: nn.Module, device: torch.device) -> None:
    """Into memory of their own, so that the files may be overwritten. Tied ones stay tied."""
    read: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for tensors in module._parameters, module._buffers:
            for key, old in tensors.items():
                if isinstance(old, Deferred):
                    if old not in read:
                        new = old.read().to(device, copy=True)
                        is_param = isinstance(old, nn.Parameter)
                        read[old] = nn.Parameter(new, old.requires_grad) if is_param else new
                        vars(read[old])["_is_hf_initialized"] = True
                    setattr(module, key, read[old])
    model.to(device)


def _warn(names: list[str], what: str) -> None:
    if names:
        patterns = ", ".join(dict.fromkeys(map(wildcarded, names)))
        warnings.warn(explain(_OPERATION, f"{patterns} {what}."), stacklevel=3)
