"""A *block* is column layers and the row layers after them, as in an attention or an MLP.

It has two forms, with the same shards. *Gathered*, the column layers give all their features and
the row layers take all, which is right whatever lies between them. *Split*, the activations stay
apart, and the forward pass costs one allreduce. That takes shards of whole heads, and an attention
that knows how many it has.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from torch import nn

from hvd._common import split_list
from hvd.parallel._pretrained.layers import Heads, KeySplit, OutputSplit, QuerySplit
from hvd.parallel._styles import ColumnSplit, RowSplit, Style
from hvd.torch._sharding import Group

# What attention modules call their sizes.
_QUERY_HEADS: Final = "num_heads", "num_attention_heads", "n_heads", "n_head"
_KEY_HEADS: Final = "num_key_value_heads", "num_kv_heads"
_WIDTHS: Final = "hidden_size", "embed_dim", "all_head_size", "split_size", "inner_dim"
_GROUPS: Final = "num_key_value_groups"  # query heads for each key head


@dataclass
class Block:
    """All by their names in the model, which outlast the conversion of the layers."""

    root: str  # the smallest module around the layers
    columns: dict[str, int]  # with the number of projections that each fuses
    rows: list[str]
    # For the split form, by module and attribute: the value in the gathered form, and the own.
    sizes: dict[tuple[str, str], tuple[int, int]] = field(default_factory=dict)

    def set_form(self, model: nn.Module, *, split: bool) -> None:
        for name in self.columns:
            vars(model.get_submodule(name))["gather_out"] = not split
        for name in self.rows:
            vars(model.get_submodule(name))["input_is_parallel"] = split
        for (name, attribute), values in self.sizes.items():
            setattr(model.get_submodule(name), attribute, values[split])

    def styles(self, model: nn.Module, group: Group) -> dict[str, Style]:
        """For the gathered form. They keep heads whole if they can, and then fill in `sizes`."""
        owner = next(iter(self.columns)).rpartition(".")[0]
        attention = model.get_submodule(owner)
        queries, keys = _head_counts(attention, model)
        widths = {name: _width(model, name, 0) // fused for name, fused in self.columns.items()}
        widths |= {name: _width(model, name, 1) for name in self.rows}
        if queries < group.size or any(width % keys for width in widths.values()):
            return self._by_blocks(None)
        if keys >= group.size:
            styles = self._by_blocks(keys)
            own_keys = len(split_list(range(keys), group.size)[group.index])
            own_queries = own_keys * queries // keys
        else:
            of_queries, of_keys = _sharing_keys(queries, keys, group.size)
            styles = dict.fromkeys(self.rows, OutputSplit(owned=of_queries))
            for name in self.columns:
                is_key = name.rpartition(".")[2].startswith(("k", "v"))
                styles[name] = KeySplit(owned=of_keys) if is_key else QuerySplit(owned=of_queries)
            if any(widths[n] % queries for n in styles if not isinstance(styles[n], KeySplit)):
                return self._by_blocks(None)
            own_keys, own_queries = 1, len(of_queries[group.index])
        width = widths[self.rows[0]]
        sizes = dict.fromkeys(_QUERY_HEADS, (queries, own_queries))
        sizes |= dict.fromkeys(_KEY_HEADS, (keys, own_keys))
        sizes |= dict.fromkeys(_WIDTHS, (width, width * own_queries // queries))
        sizes[_GROUPS] = queries // keys, own_queries // own_keys
        found = vars(attention)
        self.sizes = {
            (owner, key): pair for key, pair in sizes.items() if found.get(key) == pair[0]
        }
        return styles

    def _by_blocks(self, heads: int | None) -> dict[str, Style]:
        styles: dict[str, Style] = dict.fromkeys(self.rows, RowSplit(heads=heads))
        return styles | {n: ColumnSplit(fused=f, heads=heads) for n, f in self.columns.items()}


def find_blocks(columns: Mapping[str, int], rows: list[str]) -> Iterator[Block]:
    """From the inside out, each module that has both kinds of layer left over makes a block."""
    within = defaultdict(list)
    for name in (*columns, *rows):
        levels = name.split(".")
        for depth in range(len(levels)):
            within[tuple(levels[:depth])].append(name)
    taken: set[str] = set()
    for root in sorted(within, key=len, reverse=True):
        free = [name for name in within[root] if name not in taken]
        own = {name: columns[name] for name in free if name in columns}
        if 0 < len(own) < len(free):
            taken.update(free)
            yield Block(".".join(root), own, [name for name in free if name not in own])


def _head_counts(module: Any, model: Any) -> tuple[int, int]:
    """Of queries and of keys. What is no attention has none."""
    if "Attention" not in type(module).__name__:
        return 0, 0
    config = getattr(module, "config", None) or model.config.get_text_config()
    counts = (getattr(source, key, None) for source in (module, config) for key in _QUERY_HEADS)
    queries = next((count for count in counts if isinstance(count, int)), 0)
    return queries, max(1, queries // getattr(module, _GROUPS, 1))


def _width(model: nn.Module, name: str, dim: int) -> int:
    """The number of outputs, or for `dim` 1 of inputs. GPT-2's Conv1D has them the other way."""
    layer = model.get_submodule(name)
    return layer.get_parameter("weight").shape[dim if isinstance(layer, nn.Linear) else 1 - dim]


def _sharing_keys(queries: int, keys: int, members: int) -> tuple[Heads, Heads]:
    """Each key head goes to a run of members, who share out the query heads that attend to it."""
    of_queries: list[Any] = []
    of_keys: list[range] = []
    attending = split_list(range(queries), keys)
    for key, run in enumerate(split_list(range(members), keys)):
        of_queries += split_list(attending[key], len(run))
        of_keys += [range(key, key + 1)] * len(run)
    return tuple(of_queries), tuple(of_keys)
