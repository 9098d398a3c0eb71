"""What to start, and where."""

import math
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from hvd.launch._hosts import Host, place

# Horovod's default: ample for ssh and an interpreter, and short enough to wait for.
_START_SECONDS = 30
_SILENCE_SECONDS = 30  # likewise
_SILENCE_VARIABLE = "HOROVOD_GLOO_TIMEOUT_SECONDS"

GLOO_TAG = "[{rank}]<{stream}>:"  # before each line of output, where Horovod would use Gloo


@dataclass(frozen=True)
class JobSpec:
    """A command on `size` ranks, which fill the slots of `hosts` in order."""

    command: Sequence[str]
    size: int
    hosts: Sequence[Host]
    start_seconds: float
    variables: Mapping[str, str] = field(default_factory=dict)
    controller: str | None = None  # the user's choice: "mpi", "jsrun" or "gloo"
    interfaces: Sequence[str] = ()
    ssh_port: int | None = None
    ssh_identity_file: str | None = None
    mpi_arguments: Sequence[str] = ()
    binding_arguments: Sequence[str] = ()
    output_folder: str | None = None
    timestamps: bool = False
    verbose: bool = False
    torch_env: bool = False  # whether ranks get torchrun's variables
    silence_seconds: float = math.inf  # after which a host counts as lost
    # For each start of an elastic job:
    first_size: int = 0  # which names the output folders of them all
    is_restart: bool = False

    @property
    def placement(self) -> list[Host]:
        """The hosts that get ranks, each with the number that it gets."""
        return place(self.hosts, self.size)

    @property
    def host_of_each_rank(self) -> list[str]:
        return [name for name, ranks in self.placement for _ in range(ranks)]

    @property
    def is_local(self) -> bool:
        return all(host.is_local for host in self.placement)


def start_seconds(given: float | None) -> float:
    """How long ranks get to start."""
    return seconds("the start timeout", given, "HOROVOD_START_TIMEOUT", _START_SECONDS)


def silence_seconds(variables: Mapping[str, str]) -> float:
    """How long a host may be silent, given the `variables` that horovodrun's options set."""
    text = variables.get(_SILENCE_VARIABLE)
    given = None if text is None else float(text)
    return seconds("the Gloo timeout", given, _SILENCE_VARIABLE, _SILENCE_SECONDS)


def seconds(name: str, given: float | None, variable: str, default: float) -> float:
    """A time limit: as given, or else from the environment, or else the default."""
    value = os.environ.get(variable, "").strip() or default if given is None else given
    try:
        limit = float(value)
    except ValueError:
        limit = math.nan
    if not limit > 0:
        source = variable if given is None else name
        raise ValueError(f"{source} is {value!r}. Give a number of seconds above 0.")
    return limit


def split_arguments(option: str, text: str | None) -> list[str]:
    """The words of `text`, with quotes and "~" as for a shell. No shell ever sees them."""
    try:
        return [os.path.expanduser(word) for word in shlex.split(text or "")]
    except ValueError as error:
        raise ValueError(f"{option} is {text!r}: {str(error).lower()}. Check its quotes.") from None


def interface_names(given: Iterable[str] | None) -> list[str]:
    """The names in a comma-separated list, or in several. A set has no order, so it is sorted."""
    if isinstance(given, str):
        given = [given]
    lists = sorted(given) if isinstance(given, set | frozenset) else given or ()
    return [name for text in lists for name in text.replace(",", " ").split()]


def interface_variables(interfaces: Sequence[str]) -> dict[str, str]:
    """What keeps hvd's TCP transport and NCCL to `interfaces`, if there are any."""
    names = ["HOROVOD_GLOO_IFACE", "NCCL_SOCKET_IFNAME"] if interfaces else []
    return dict.fromkeys(names, ",".join(interfaces))
