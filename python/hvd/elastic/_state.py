"""What an elastic job keeps from one set of hosts to the next."""

import math
import pickle
import time
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

import cloudpickle

from hvd import _collectives, _runtime
from hvd._bootstrap import Message
from hvd._common import explain
from hvd.elastic import _launcher
from hvd.elastic._journal import Journal
from hvd.exceptions import HostsUpdatedInterrupt

_HOSTS_REMOVED, _HOSTS_MIXED = 1, 3  # Horovod's bits: 1 for removed, 2 for added

# Rank 0 asks horovodrun for news no more often, since scripts may check after every batch.
_NEWS_SECONDS = 0.1

_PICKLE_PROTOCOL = 5


class State:
    """Subclasses supply `save`, `restore` and `sync`, and may supply `reset`.

    A commit holds the attributes that `save` assigns, and the dicts and lists among the attributes
    that it changes. In the next job, they are put back and `restore` is called.
    """

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] = _collectives.broadcast_object,
        get_rank: Callable[[], int] = _runtime.rank,
    ) -> None:
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._reset_callbacks: list[Callable[[], object]] = []
        self._host_changes: list[tuple[float, int]] = []
        self._last_change = -math.inf
        self._asked_at = -math.inf
        self._commits = 0
        self._runs = 0  # the calls of `run` that are under way
        # Only `run` opens it. An earlier commit would replace the one that `run` resumes from.
        self._journal: Journal | None = None
        self._snapshot_names: set[str] = set()

    def save(self) -> None:
        """Remember the current values, in memory."""
        raise NotImplementedError(f"{type(self).__qualname__} must define save().")

    def restore(self) -> None:
        """Return to the values that were last saved."""
        raise NotImplementedError(f"{type(self).__qualname__} must define restore().")

    def sync(self) -> None:
        """Give every rank the values of rank 0."""
        raise NotImplementedError(f"{type(self).__qualname__} must define sync().")

    def reset(self) -> None:
        """Adapt to a new number of ranks."""

    def commit(self) -> None:
        """Save, keep the result safe from failures, and `check_host_updates`. Collective."""
        self._keep(is_progress=True)
        self._commits += 1
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Raise HostsUpdatedInterrupt on all ranks, if rank 0 has heard of a change. Collective."""
        self._ask_for_news()
        changes, self._host_changes = self._host_changes, []
        latest, kinds = self._last_change, 0
        for timestamp, kind in changes:
            if timestamp > self._last_change:
                latest, kinds = max(latest, timestamp), kinds | kind
        before, self._last_change, kinds = self._bcast_object((self._last_change, latest, kinds))
        if self._last_change > before:
            raise HostsUpdatedInterrupt(skip_sync=kinds == _HOSTS_REMOVED)

    def on_hosts_updated(self, timestamp: float, update_res: int) -> None:
        """Note a change of hosts, for the next `check_host_updates`."""
        self._host_changes.append((timestamp, int(update_res)))

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Have `callbacks` called, without arguments, whenever training resumes."""
        added = list(callbacks) if isinstance(callbacks, Iterable) else None
        if added is None or not all(map(callable, added)):
            problem = f"got {callbacks!r}. Pass a list of functions."
            raise TypeError(explain("register_reset_callbacks", problem))
        self._reset_callbacks += added

    def on_reset(self) -> None:
        """Call `reset`, and then the reset callbacks."""
        self._host_changes = []
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def __setattr__(self, name: str, value: Any) -> None:
        if (assigned := vars(self).get("_assigned")) is not None:
            assigned.add(name)
        super().__setattr__(name, value)

    def _ask_for_news(self) -> None:
        if _launcher.caller is None or not self._runs or self._rank() != 0:
            return
        if time.monotonic() - self._asked_at >= _NEWS_SECONDS:
            self._asked_at = time.monotonic()
            if _launcher.caller.ask(Message.NEWS):
                self.on_hosts_updated(time.time(), _HOSTS_MIXED)

    def _keep(self, *, is_progress: bool) -> None:
        self._save_and_watch()
        if self._journal is not None:
            self._journal.record(
                lambda file: self._dump(self._export(), file), is_progress=is_progress
            )

    def _save_and_watch(self) -> None:
        """Call `save`, and learn in which attributes it keeps its snapshot."""
        own = vars(self)
        # Shallow copies keep the old items alive, so that no new one can have the same id.
        before = {name: own[name].copy() for name in own if type(own[name]) in (dict, list)}
        own["_assigned"] = assigned = set[str]()
        try:
            self.save()
        finally:
            del own["_assigned"]
        changed = {name for name in before if _ids(before[name]) != _ids(own.get(name))}
        self._snapshot_names |= assigned | changed

    def _export(self) -> dict[str, Any]:
        """What was last saved, as a commit holds it."""
        names = sorted(self._snapshot_names & vars(self).keys() - self._exported_otherwise())
        if not self._snapshot_names:
            problem = (
                f"{type(self).__qualname__}.save() assigned no attribute, so there is nothing to "
                "resume from. Keep its snapshot in one, as in 'self.saved = self.table.copy()'."
            )
            raise TypeError(explain("commit", problem))
        return {"attributes": {name: vars(self)[name] for name in names}}

    def _exported_otherwise(self) -> set[str]:
        """The attributes that `_export` stores under keys of their own."""
        return set()

    def _import(self, contents: dict[str, Any]) -> None:
        """Make what `_export` returned the last thing saved."""
        vars(self).update(contents["attributes"])
        self._snapshot_names |= contents["attributes"].keys()

    def _dump(self, contents: dict[str, Any], file: BinaryIO) -> None:
        # cloudpickle would copy the script's classes, and the copies are not the next job's own.
        start = file.tell()
        try:
            self._pickle(contents, file, pickle)
        except (pickle.PicklingError, AttributeError, TypeError):
            file.seek(start)
            file.truncate()
            self._pickle(contents, file, cloudpickle)

    def _pickle(self, contents: dict[str, Any], file: BinaryIO, module: Any) -> None:
        module.dump(contents, file, _PICKLE_PROTOCOL)

    def _unpickle(self, file: BinaryIO) -> Any:
        return pickle.load(file)

    def _check_same_names(self, committed: Iterable[str], own: Iterable[str]) -> None:
        if (theirs := sorted(committed)) != (ours := sorted(own)):
            problem = (
                f"the commit holds {theirs}, but this {type(self).__qualname__} has {ours}. Build "
                "the state as the job that committed did, or give this job a folder of its own."
            )
            raise ValueError(explain("elastic.run", problem))


class ObjectState(State):
    """A state with an attribute for each keyword. `save` remembers them by reference."""

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] = _collectives.broadcast_object,
        get_rank: Callable[[], int] = _runtime.rank,
        **kwargs: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._saved_state = kwargs
        for name in kwargs:
            if hasattr(State, name):
                problem = f"the keyword {name!r} would hide the method of that name. Rename it."
                raise ValueError(explain(type(self).__qualname__, problem))
        self._assign_saved()

    def save(self) -> None:
        self._saved_state = {name: getattr(self, name) for name in self._saved_state}

    def restore(self) -> None:
        self._assign_saved()

    def sync(self) -> None:
        if self._saved_state:
            self._saved_state = self._bcast_object(self._saved_state)
            self._assign_saved()

    def _assign_saved(self) -> None:
        for name, value in list(self._saved_state.items()):
            setattr(self, name, value)

    def _export(self) -> dict[str, Any]:
        return super()._export() | {"values": self._saved_state}

    def _exported_otherwise(self) -> set[str]:
        return {"_saved_state"}

    def _import(self, contents: dict[str, Any]) -> None:
        self._check_same_names(contents.get("values", ()), self._saved_state)
        super()._import(contents)
        self._saved_state = contents["values"]


def _ids(container: Any) -> list[Any] | None:
    if type(container) is dict:
        return [(id(key), id(value)) for key, value in container.items()]
    return list(map(id, container)) if type(container) is list else None
