"""From a model's `tp_plan`, and the user's entries, to hvd's styles and blocks."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Final, NamedTuple

from torch import nn

from hvd._common import explain
from hvd.parallel._conversion import Styles, named
from hvd.parallel._pretrained.blocks import Block, find_blocks
from hvd.parallel._pretrained.layers import WordSplit
from hvd.parallel._styles import ColumnSplit, RowSplit, Style, is_linear
from hvd.torch._sharding import Group

Entry = str | Style | None  # one of transformers' words, one of hvd's styles, or None for whole
Plan = Mapping[str, Entry]
_Entries = dict[nn.Module, tuple[str, Entry]]

# transformers' words. The first two kinds make blocks; a column's number is of fused projections.
_COLUMNS: Final = {"colwise": 1, "unit_colwise": 1, "packed_colwise": 2, "qkv_colwise": 3}
_ROWS: Final = "rowwise", "unit_rowwise"
_ALONE: Final[Mapping[str, Style]] = {
    "colwise_gather_output": ColumnSplit(),
    "rowwise_split_input": RowSplit(),
    "embedding_rowwise": WordSplit(),
}
# These say only that a whole tensor's gradient comes in parts, which hvd finds out by itself.
_WHOLE: Final = "replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj", "local_params"
_WORDS: Final = *_COLUMNS, *_ROWS, *_ALONE, *_WHOLE

_GPT2: Final = {
    "h.*.attn.c_attn": "qkv_colwise",
    "h.*.attn.c_proj": "rowwise",
    "h.*.mlp.c_fc": "colwise",
    "h.*.mlp.c_proj": "rowwise",
}
_BERT: Final = {
    "encoder.layer.*.attention.self.query": "colwise",
    "encoder.layer.*.attention.self.key": "colwise",
    "encoder.layer.*.attention.self.value": "colwise",
    "encoder.layer.*.attention.output.dense": "rowwise",
    "encoder.layer.*.intermediate.dense": "colwise",
    "encoder.layer.*.output.dense": "rowwise",
}
_FUSED_MLP: Final = {
    "layers.*.mlp.gate_up_proj": "packed_colwise",
    "layers.*.mlp.down_proj": "rowwise",
}
# By model type, within the base model: what its own plan lacks, or gathers without need.
_OUR_PLANS: Final = {
    "gpt2": _GPT2,
    **dict.fromkeys(["bert", "roberta", "xlm-roberta"], _BERT),
    **dict.fromkeys(["phi3", "glm", "glm4"], _FUSED_MLP),
}


class Planned(NamedTuple):
    styles: Styles  # with all blocks gathered
    blocks: list[Block]
    unknown: list[str]  # modules that stay whole, as we lack the style that their model gives them


def planned(model: Any, group: Group, plan: Plan | None, extra_plan: Plan | None) -> Planned:
    entries = _models_entries(model) if plan is None else _users_entries(model, "plan", plan)
    entries |= _users_entries(model, "extra_plan", extra_plan or {})
    if not any(entry for _, entry in entries.values()):
        problem = (
            f"{type(model).__name__} has no tp_plan, and no plan names a layer to split. Pass "
            'plan={"layers.*.mlp.up": "colwise", "layers.*.mlp.down": "rowwise", ...}.'
        )
        raise _error(problem)
    if plan is None:
        _add_vocabulary(model, entries)
    _follow_ties(model, entries)

    styles: dict[str, Style] = {}
    columns, rows, unknown = {}, [], []
    for module, (name, entry) in entries.items():
        if isinstance(entry, Style):
            styles[name] = entry
        elif entry is None or entry in _WHOLE:
            continue
        elif entry not in _WORDS:
            unknown.append(name)
        elif not (WordSplit._fits if entry == "embedding_rowwise" else is_linear)(module):
            problem = (
                f"{name} is planned as {entry}, but a {type(module).__qualname__} cannot be split "
                f"so. To leave it whole, pass extra_plan={{{wildcarded(name)!r}: None}}."
            )
            raise _error(problem)
        elif entry in _COLUMNS:
            styles[name], columns[name] = ColumnSplit(), _COLUMNS[entry]
        elif entry in _ROWS:
            styles[name] = RowSplit()
            rows.append(name)
        else:
            styles[name] = _ALONE[entry]
    blocks = list(find_blocks(columns, rows))
    for block in blocks:
        styles |= block.styles(model, group)
    by_module = {model.get_submodule(name): (name, style) for name, style in styles.items()}
    return Planned(by_module, blocks, unknown)


def wildcarded(name: str) -> str:
    return ".".join("*" if level.isdigit() else level for level in name.split("."))


def _models_entries(model: Any) -> _Entries:
    """A family's plan also names layers that only some of its models have, and bare parameters."""
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    ours = _OUR_PLANS.get(model.config.model_type, {})
    plan = {**(model.tp_plan or {}), **{prefix + key: word for key, word in ours.items()}}
    return {
        module: (name, word) for key, word in plan.items() for name, module in named(model, key)
    }


def _users_entries(model: nn.Module, argument: str, plan: Plan) -> _Entries:
    if not isinstance(plan, Mapping):
        raise _error(f"{argument} is {plan!r}. Pass a dict from modules' names to their styles.")
    entries: _Entries = {}
    for pattern, entry in plan.items():
        if not (entry is None or isinstance(entry, Style) or entry in _WORDS):
            problem = (
                f"{argument} has {entry!r} for {pattern}. Pass None, one of hvd's styles, "
                f"or one of {', '.join(_WORDS)}."
            )
            raise _error(problem)
        if not (hits := named(model, pattern)):
            raise _error(f"{pattern!r} in {argument} names no submodule. See named_modules().")
        entries |= {module: (name, entry) for name, module in hits}
    return entries


def _add_vocabulary(model: Any, entries: _Entries) -> None:
    """Plans often leave out the two largest matrices."""
    names = {module: name for name, module in model.named_modules()}
    is_text = model.main_input_name == "input_ids"
    for module in (model.get_input_embeddings(), model.get_output_embeddings()) if is_text else ():
        if module in names and (word := _by_vocabulary(module)):
            entries.setdefault(module, (names[module], word))


def _follow_ties(model: nn.Module, entries: _Entries) -> None:
    """The users of a tied vocabulary are split together, or else none of them is."""
    users = defaultdict(list)
    for name, module in model.named_modules():
        if (weight := module._parameters.get("weight")) is not None:
            users[weight].append((name, module))
    for tied in users.values():
        if len(tied) > 1 and any(module in entries for _, module in tied):
            wanted = {m: entries.get(m) or (name, _by_vocabulary(m)) for name, m in tied}
            is_whole = any(entry is None or entry in _WHOLE for _, entry in wanted.values())
            for module, (name, entry) in wanted.items():
                entries[module] = name, None if is_whole and isinstance(entry, str) else entry


def _by_vocabulary(module: nn.Module) -> str | None:
    if WordSplit._fits(module):
        return "embedding_rowwise"
    return "colwise_gather_output" if is_linear(module) else None


def _error(problem: str) -> ValueError:
    return ValueError(explain("from_pretrained", problem))
