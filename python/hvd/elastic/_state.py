"""What an elastic job keeps from one set of hosts to the next."""

import functools
import io
import math
import pickle
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar

import cloudpickle

from hvd import _collectives, _runtime
from hvd._bootstrap import Message
from hvd._common import explain
from hvd.elastic import _digests, _launcher, _meeting
from hvd.elastic._contents import Fingerprint
from hvd.elastic._journal import Journal
from hvd.exceptions import HostsUpdatedInterrupt

_HOSTS_REMOVED, _HOSTS_MIXED = 1, 3  # Horovod's bits: 1 for removed, 2 for added

# Rank 0 asks horovodrun for news no more often, since scripts may check after every batch.
_NEWS_SECONDS = 0.1

_PICKLE_PROTOCOL = 5

# Things that are split among the ranks, numbered: a description, and a count of their changes.
Parts = Mapping[int, tuple[str, object]]


class State:
    """Subclasses supply `save`, `restore` and `sync`, and may supply `reset`.

    A commit holds the attributes that `save` assigns or changes in place. In the next job, they are
    put back and `restore` is called.
    """

    # For each front end that splits things, what finds those that a state does not hold.
    _finders: ClassVar[list[Callable[["State"], Parts]]] = []
    _running: ClassVar[list["State"]] = []  # those that are within `run`

    _origin = ""  # where it was built, by which the next job knows it
    _outside: Parts | None = None  # what the finders found at the last look
    _members: frozenset[str] = frozenset()  # the attributes with states that `save` uses

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] = _collectives.broadcast_object,
        get_rank: Callable[[], int] = _runtime.rank,
    ) -> None:
        self._origin = _digests.of_place()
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
        # What `save` uses and leaves as it is; None once training has changed it. A buffer into
        # which `save` has only ever written the same values is among the others.
        self._constants: dict[str, Fingerprint | None] = {}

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
        if self._journal is None and any(state._is_kept() for state in self._running):
            problem = (
                f"this {type(self).__qualname__} has not been passed to elastic.run, so a job that "
                "resumed would lack it. Put its values in the state that has."
            )
            raise ValueError(explain("commit", problem))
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

    if not TYPE_CHECKING:  # or any name would pass for an attribute

        def __getattribute__(self, name: str) -> Any:
            own = object.__getattribute__(self, "__dict__")
            before = own.get("_before")
            if before is not None and name in own and name not in before:
                is_known = name in own["_snapshot_names"] or name in own.get("_saved_state", ())
                if not is_known and name not in own["_assigned"]:
                    before[name] = Fingerprint(own[name])
            return object.__getattribute__(self, name)

    def _ask_for_news(self) -> None:
        if _launcher.caller is None or not self._runs or self._rank() != 0:
            return
        if time.monotonic() - self._asked_at >= _NEWS_SECONDS:
            self._asked_at = time.monotonic()
            if _launcher.caller.ask(Message.NEWS):
                self.on_hosts_updated(time.time(), _HOSTS_MIXED)

    def _is_kept(self) -> bool:
        """Whether its commits outlast the process."""
        return self._journal is not None and self._journal.is_kept

    def _keep(self, *, is_progress: bool) -> None:
        if is_progress:
            self._check_replicas()
        self._save_and_watch()
        if self._journal is not None and self._journal.is_kept:
            export = functools.partial(self._export_whole, is_progress)
            self._journal.record(export, self._dump, self._try_loading, is_progress=is_progress)

    def _save_and_watch(self) -> None:
        """Call `save`, and learn in which attributes it keeps its snapshot."""
        own, assigned, before = vars(self), set[str](), dict[str, Fingerprint]()
        # Only a subclass's `save` writes where we cannot know, and only a kept commit needs to.
        is_ours = type(self).save.__module__.startswith("hvd.")
        if not is_ours and (self._journal is None or self._journal.is_kept):
            own["_before"] = before
        own["_assigned"] = assigned
        try:
            self.save()
        finally:
            del own["_assigned"]
            own.pop("_before", None)
        compared = before.keys() & own.keys() - assigned
        changed = {name for name in compared if before[name] != Fingerprint(own[name])}
        self._snapshot_names |= assigned | changed
        self._members = frozenset(name for name in compared - changed if _states_in(own[name]))
        self._constants = {
            name: before[name] if self._constants.get(name, before[name]) == before[name] else None
            for name in compared - changed
        }

    def _with_members(self) -> list["State"]:
        return [self, *(member for value in vars(self).values() for member in _states_in(value))]

    def _enter(self, describe: Callable[[], Any]) -> None:
        """`run` has been called with it, or with a state that holds it."""

    def _rates(self) -> list[float]:
        """The learning rates that all ranks must share."""
        return []

    def _checksums(self) -> list[int]:
        """Of the weights that all ranks must share."""
        return []

    def _check_replicas(self) -> None:
        if _meeting.has_had_newcomers:
            states = self._with_members()
            rates = [rate for each in states for rate in each._rates()]
            sums = [value for each in states for value in each._checksums()]
            _meeting.check_replicas({"learning rates": rates, "weights' checksums": sums})

    def _obstacle(self) -> str | None:
        """Why the process could not go on from a commit among other ranks, if so."""
        states = self._with_members()
        for find in self._finders:
            lacking = [find(state) for state in states]
            for key, (what, _) in lacking[0].items():
                if all(key in parts for parts in lacking):
                    return f"{what} is cut for the old ranks, and is not in the state"
        return None

    def _inputs(self) -> object:
        """The values that the script has given it, as far as they are known."""
        return None

    def _is_empty(self) -> bool:
        return False

    def _look_outside(self) -> Parts:
        """What the ranks have split among themselves, and the state does not hold."""
        if not self._is_kept() or self._is_empty():
            return {}
        return {key: found for find in self._finders for key, found in find(self).items()}

    def _export_whole(self, is_progress: bool) -> dict[str, Any]:
        """`_export`, unless a job that resumed from it would lack something."""
        is_untrained = self._constants and all(self._constants.values())
        if is_progress and not (self._snapshot_names or self._members or is_untrained):
            problem = (
                f"{type(self).__qualname__}.save() changed no attribute, so there is nothing to "
                "resume from. Keep its snapshot in one, as in 'self.saved = self.table.copy()'."
            )
            raise TypeError(explain("commit", problem))
        before, now = self._outside or {}, self._look_outside()
        for key, (what, _) in now.items():
            if before.get(key, now[key]) != now[key]:
                problem = (
                    f"{what} has changed outside the state, and a job that resumed would lack it. "
                    "Pass what holds it to a TorchState, as in TorchState(model, optimizer, "
                    "tables=tables)."
                )
                raise ValueError(explain("commit", problem))
        self._outside = now
        return self._export()

    def _export(self) -> dict[str, Any]:
        """What was last saved, as a commit holds it. Collective."""
        names = sorted(self._snapshot_names & vars(self).keys() - self._exported_otherwise())
        members = {
            name: [member._as_member() for member in _states_in(vars(self)[name])]
            for name in sorted(self._members)
        }
        return {
            "attributes": {name: vars(self)[name] for name in names},
            "members": members,
            "constants": {name: c.read_arrays() for name, c in self._constants.items() if c},
        }

    def _as_member(self) -> bytes:
        """Its part in the commit of a state that holds it."""
        self._save_and_watch()
        self._dump(self._export(), file := io.BytesIO())
        return file.getvalue()

    def _exported_otherwise(self) -> set[str]:
        """The attributes that `_export` stores under keys of their own."""
        return set()

    def _import(self, contents: dict[str, Any]) -> None:
        """Make what `_export` returned the last thing saved."""
        vars(self).update(contents["attributes"])
        self._snapshot_names |= contents["attributes"].keys()
        if self._rank() == 0:  # `sync` knows which of them the ranks share
            for name, arrays in contents.get("constants", {}).items():
                Fingerprint(vars(self).get(name)).write_arrays(arrays)
        for name, stored in contents.get("members", {}).items():
            for member, data in zip(_states_in(getattr(self, name)), stored, strict=True):
                member._import(member._unpickle(io.BytesIO(data)))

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

    def _unpickle_on_trial(self, file: BinaryIO) -> None:
        self._unpickle(file)

    def _try_loading(self, file: BinaryIO) -> None:
        try:
            self._unpickle_on_trial(file)
        except Exception as error:
            problem = (
                f"a value of the state pickles, but does not unpickle ({error!r}). The last commit "
                "stands. Mend that value's class, or leave it out."
            )
            raise TypeError(explain("commit", problem)) from error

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
            self._saved_state = self._broadcast(self._saved_state)
            self._assign_saved()

    def _broadcast(self, values: dict[str, Any]) -> Any:
        return self._bcast_object(values)

    def _inputs(self) -> object:
        return self._saved_state

    def _is_empty(self) -> bool:
        """Then the script keeps all of its state in some other way, such as a checkpoint."""
        is_bare = self._snapshot_names <= {"_saved_state"} and not self._members
        return is_bare and all(value is None for value in self._saved_state.values())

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


def _states_in(value: object) -> list[State]:
    value = list(value.values()) if isinstance(value, dict) else value
    listed = value if isinstance(value, list | tuple) else [value]
    return [item for item in listed if isinstance(item, State)]
