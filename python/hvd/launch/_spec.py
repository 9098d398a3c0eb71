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
    return seconds("start timeout", given, _START_SECONDS)


def silence_seconds(given: float | None) -> float:
    """How long a host may be silent."""
    return seconds("Gloo timeout seconds", given, _SILENCE_SECONDS)


def seconds(what: str, given: float | None, default: float) -> float:
    """A time limit: as given, or as the HOROVOD_* variable named for it says, or the default."""
    variable = "HOROVOD_" + what.upper().replace(" ", "_")
    value = os.environ.get(variable, "").strip() or default if given is None else given
    try:
        limit = float(value)
    except ValueError:
        limit = math.nan
    if not limit > 0:
        source = variable if given is None else f"the {what.removesuffix(' seconds')}"
        raise ValueError(f"{source} is {value!r}. Give a number of seconds above 0.")
    return limit


def split_arguments(option: str, text: str | None) -> list[str]:
    """The words of `text`, with quotes and "~" as for a shell. No shell ever sees them."""
    try:
        return [os.path.expanduser(word) for word in shlex.split(text or "")]
    except ValueError as error:
        raise ValueError(f"{option} is {text!r}: {str(error).lower()}. Check its quotes.") from None


def split_interfaces(lists: Iterable[str]) -> list[str]:
    """The names in some comma-separated lists."""
    return [name for text in lists for name in text.replace(",", " ").split()]
