"""The names by which ranks pair their gradients."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from hvd import _runtime
from hvd.torch._optimizer.options import OPERATION, Options

_name_uses: Counter[tuple[object, str]] = Counter()


def name_parameters(optimizer: Optimizer, options: Options) -> None:
    for group_index, group in enumerate(optimizer.param_groups):
        for index, param in enumerate(group["params"]):
            options.names.setdefault(param, f"allreduce.noname.{group_index}.{index}")


def wire_names(params: Sequence[Tensor], options: Options, known: dict[int, str]) -> dict[int, str]:
    """By id, the parameters' names in requests. Those that are `known` stay.

    Two models often use the same names, so a name's later uses in the job are numbered.
    """
    # By ranks, since a removed set's id passes to a set with other members.
    scope = _runtime.require_world(OPERATION).token, tuple(options.process_set.ranks or ())
    names = {id(param): known[id(param)] for param in params if id(param) in known}
    for param in params:
        if id(param) not in names:
            name = options.names[param]
            _name_uses[scope, name] += 1
            uses = _name_uses[scope, name]
            names[id(param)] = name if uses == 1 else f"{name}#{uses}"
    return names


def forget_names() -> None:
    _name_uses.clear()
