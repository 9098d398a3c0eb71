"""The part of a checkpoint that holds a state dict of the model, under plain names."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from hvd._storage import Unfit
from hvd.torch._sharding import placement_of
from hvd.train._checkpoint import plain, shares
from hvd.train._checkpoint.names import Names
from hvd.train._checkpoint.pieces import Reader, Writer
from hvd.train._checkpoint.plain import Json

_MEND = "Build the model as it was built then, or pass another path."


class ModelState:
    """Outside this class, `values` are keyed as the model's state dict is, and `nodes` plainly."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.names = Names(model)
        self.live = model.state_dict(keep_vars=True)  # its tensors know their placement
        self._metadata = getattr(self.live, "_metadata", None) or {}
        self._keys = {self.names.plain(key): key for key in self.live}

    def parameters(self) -> dict[str, nn.Parameter]:
        named = self.model.named_parameters(remove_duplicate=False)
        return {self.names.plain(name): param for name, param in named}

    def statistics(self) -> set[str]:
        """The entries that forward passes write, so that they differ between mere replicas."""
        buffers = [name for name, _ in self.model.named_buffers(remove_duplicate=False)]
        return set(map(self.names.plain, [*buffers, *filter(_is_extra_state, self.live)]))

    def metadata(self) -> Json:
        """Each module's version, and the like. hvd's own marks are true of one layout only."""
        return {
            self.names.module(path): {
                key: value
                for key, value in entries.items()
                if type(value) in (bool, int, str) and not key.startswith("hvd")
            }
            for path, entries in self._metadata.items()
        }

    def encode(self, writer: Writer, where: str, values: Mapping[str, Any]) -> Json:
        nodes = {}
        for key, value in values.items():
            name = self.names.plain(key)
            if is_lazy(value):
                raise Unfit(f"{name!r} has no shape yet. Run a batch through the model first.")
            _check_has_memory(name, value)
            store = shares.store_like(writer, self.live.get(key))
            nodes[name] = plain.encode(value, f"{where}/{name}", store)
        return nodes

    def decode(self, reader: Reader, nodes: Json, *, kept: bool = True) -> dict[str, Any]:
        """Unless the values are to be `kept`, those that loading copies may stay in the files."""
        values = {}
        for name, node in nodes.items():
            key = self._keys.get(name) or self.names.key(name)
            own, share = self.live.get(key), None
            if isinstance(own, Tensor) and placement_of(own):
                share = shares.share_of(own)
                check_shape(name, node, share.shape)
            copy = kept or not isinstance(own, Tensor) or _is_extra_state(key)
            values[key] = plain.decode(node, partial(reader.read, share=share, copy=copy))
        return values

    def load(self, reader: Reader, nodes: Json, metadata: Json) -> None:
        """The modules decide what fits, since they may adapt to an entry, or convert it."""
        for name, key in self._keys.items():
            _check_has_memory(name, self.live[key])
        values: Any = OrderedDict(self.decode(reader, nodes, kept=False))
        # Of a module and its wrappers, which share a plain path, the module comes last.
        paths = {self.names.module(path): path for path in self._metadata}
        values._metadata = dict(self._metadata) | {
            path: self._metadata[path] | metadata.get(name, {}) for name, path in paths.items()
        }
        try:
            self.model.load_state_dict(values)
        except RuntimeError as refusal:
            for name, problem in self._mismatches(nodes):
                if name.rpartition(".")[2] in str(refusal):
                    raise Unfit(f"it is from another model: {problem}. {_MEND}") from refusal
            raise Unfit(f"the model does not take it. {_MEND} {refusal}") from refusal

    def _mismatches(self, nodes: Json) -> Iterator[tuple[str, str]]:
        own = self._keys.keys()
        for names, place in (own - nodes, "lacks"), (nodes.keys() - own, "has a surplus"):
            if names:
                more = f" and {len(names) - 1} more" if len(names) > 1 else ""
                yield min(names), f"it {place} {min(names)!r}{more}"
        for name, key in self._keys.items():
            value, saved = self.live[key], _shape(nodes.get(name))
            if saved is None or _is_extra_state(key) or not isinstance(value, Tensor):
                continue
            if not is_lazy(value) and saved != (shape := shares.share_of(value).shape):
                yield name, _shapes_differ(name, saved, shape)


def check_shape(name: str, node: Json, shape: tuple[int, ...]) -> None:
    if (saved := _shape(node)) != shape:
        raise Unfit(f"it is from another model: {_shapes_differ(name, saved, shape)}. {_MEND}")


def _shapes_differ(name: str, saved: object, own: object) -> str:
    return f"{name!r} has shape {saved} there and {own} here"


def _shape(node: Json) -> tuple[int, ...] | None:
    return tuple(node["tensor"]["shape"]) if isinstance(node, dict) and "tensor" in node else None


def _check_has_memory(name: str, value: object) -> None:
    if isinstance(value, Tensor) and value.is_meta:
        raise Unfit(
            f"{name!r} is on the meta device, which holds no values. Call model.to_empty(device="
            "...) first, and fill the buffers that a state dict leaves out."
        )


def _is_extra_state(name: str) -> bool:
    return name.endswith("_extra_state")
