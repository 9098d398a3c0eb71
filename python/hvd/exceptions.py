"""The exceptions of Horovod's API, and the kinds of failure that hvd tells apart."""

from typing import TypeVar

__all__ = [
    "HorovodInternalError",
    "HorovodVersionMismatchError",
    "HostsUpdatedInterrupt",
    "MismatchError",
    "PeerLostError",
    "RankError",
    "ShutdownError",
    "StallError",
]


class HorovodInternalError(RuntimeError):
    """A collective failed. Most failures raise one of the subclasses.

    A rank that breaks off a transfer, for Ctrl-C or for lack of working memory, raises this class
    itself, and its process set is closed. As in Horovod, a collective before `init` raises it too.
    """


_Kind = TypeVar("_Kind", bound=type[HorovodInternalError])


def _kind(kind: _Kind) -> _Kind:
    """Nest it in its base, so that a traceback has the name for which people search their logs."""
    kind.__qualname__ = f"{HorovodInternalError.__name__}.{kind.__name__}"
    setattr(HorovodInternalError, kind.__name__, kind)
    return kind


@_kind
class MismatchError(HorovodInternalError):
    """The ranks asked for different things. All of them raise this, and later calls work."""


@_kind
class RankError(HorovodInternalError):
    """Some rank could not do its part. All of them raise this, and later calls work.

    The cause may be an `out` that does not fit, no memory for the result, or an object that cannot
    be pickled.
    """

    _cause = ""  # the name of the class that it had there, if it was an exception


@_kind
class PeerLostError(HorovodInternalError):
    """Another rank has left, given up or been cut off. The process set takes no more calls."""


@_kind
class StallError(HorovodInternalError):
    """A wait outlasted the stall shutdown time, or its group's timeout. The set is closed."""


@_kind
class ShutdownError(HorovodInternalError):
    """This rank has shut down, or removed the process set."""


class HostsUpdatedInterrupt(RuntimeError):
    """The hosts of an elastic job have changed. `elastic.run` catches this.

    `skip_sync` says that the ranks need not synchronize their state afterwards.
    """

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class HorovodVersionMismatchError(ImportError):
    """Never raised, as nothing is built against a framework. Scripts name it in `except`."""

    def __init__(self, name: str, version: str, installed_version: str) -> None:
        super().__init__(f"built for {name} {version}, but {installed_version} is installed")
        self.name = name
        self.version = version
        self.installed_version = installed_version

    def __reduce__(self) -> tuple[type, tuple[str | None, str, str]]:
        return type(self), (self.name, self.version, self.installed_version)
