"""What an elastic job keeps from one set of hosts to the next."""

import functools
import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from hvd import _collectives, _runtime
from hvd._bootstrap import Message
from hvd._common import explain
from hvd.elastic import _digests, _launcher, _meeting
from hvd.elastic._journal import Journal
from hvd.elastic._storable import Storable, members_in
from hvd.exceptions import HostsUpdatedInterrupt

_HOSTS_REMOVED, _HOSTS_MIXED = 1, 3  # Horovod's bits: 1 for removed, 2 for added

# Rank 0 asks horovodrun for news no more often, since scripts may check after every batch.
_NEWS_SECONDS = 0.1

# Things that are split among the ranks, numbered: a description, and a count of their changes.
Parts = Mapping[int, tuple[str, object]]


class State(Storable):
    """The values that an elastic job keeps when its ranks change. Pass it to `run`.

    Subclasses define `save`, `restore` and `sync`, and may define `reset`. A commit holds the
    attributes that `save` assigns or changes in place, which must pickle. Of the attributes that
    `save` only reads, it holds other states, and arrays that training has not changed. When a job
    resumes, they are put back and then `restore` is called.
    """

    # For each front end that splits things, what finds those that a state does not hold.
    _finders: ClassVar[list[Callable[["State"], Parts]]] = []
    # Each names a thing that was built for the old ranks and still exists, if there is one.
    _leftovers: ClassVar[list[Callable[[], str | None]]] = []
    _running: ClassVar[list["State"]] = []  # those that are within `run`

    _origin = ""  # where it was built, by which the next job knows it
    _outside: Parts | None = None  # what the finders found at the last look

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
        self._snapshot_names, self._constants = set(), {}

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
        """Save the state where it survives failures, and then call `check_host_updates`.

        Every rank must call it, between optimizer steps. Until the state is passed to `run` its
        commits stay in memory, and within another state's `run` they raise ValueError. If a value
        does not pickle or unpickle, it raises and the previous commit stands.
        """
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
        """Raise `HostsUpdatedInterrupt` on all ranks if hosts have been added or removed.

        Every rank must call it. It costs one small broadcast. `run` catches the exception and
        commits before the ranks change, so no work is lost.
        """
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
        """Have `callbacks` called, without arguments, whenever training resumes.

        They run on every rank, new ones included, so they may make collective calls. What they
        change in the state is kept.
        """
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

    def _may_be_kept(self) -> bool:
        return self._journal is None or self._journal.is_kept

    def _keep(self, *, is_progress: bool) -> None:
        if is_progress:
            self._check_replicas()
        self._save_and_watch()
        if self._journal is not None and self._journal.is_kept:
            export = functools.partial(self._export_whole, is_progress)
            self._journal.record(export, self._dump, self._try_loading, is_progress=is_progress)

    def _with_members(self) -> list["State"]:
        return [self, *(member for value in vars(self).values() for member in members_in(value))]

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

    def _check_same_names(self, committed: Iterable[str], own: Iterable[str]) -> None:
        if (theirs := sorted(committed)) != (ours := sorted(own)):
            problem = (
                f"the commit holds {theirs}, but this {type(self).__qualname__} has {ours}. Build "
                "the state as the job that committed did, or give this job a folder of its own."
            )
            raise ValueError(explain("elastic.run", problem))


class ObjectState(State):
    """A state with an attribute for each keyword, as in `ObjectState(epoch=0)`.

    The values must pickle. `save` remembers them by reference, so `restore` alone does not undo a
    change made in place. A keyword with the name of a method raises ValueError.
    """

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
        """Remember the object that each attribute refers to."""
        self._saved_state = {name: getattr(self, name) for name in self._saved_state}

    def restore(self) -> None:
        """Set each attribute to its saved value."""
        self._assign_saved()

    def sync(self) -> None:
        """Give every rank the saved values of rank 0."""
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
