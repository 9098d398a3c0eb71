"""What a commit holds of a state, and how that is pickled.

Horovod's `save` may keep its snapshot in any attribute. So it is watched as it runs, to learn which
it assigns, changes in place or only uses.
"""

import io
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, BinaryIO

import cloudpickle

from hvd._common import explain
from hvd.elastic._contents import Fingerprint

_PICKLE_PROTOCOL = 5


class Storable:
    """The part of `State` that turns its last `save` into a commit's contents, and back."""

    _rank: Callable[[], int]
    _members: frozenset[str] = frozenset()  # the attributes with states that `save` uses
    _snapshot_names: set[str]  # the attributes that `save` has assigned or changed
    # What `save` uses and leaves as it is; None once training has changed it. A buffer into which
    # `save` has only ever written the same values is among the others.
    _constants: dict[str, Fingerprint | None]

    def save(self) -> None:
        raise NotImplementedError

    def _may_be_kept(self) -> bool:
        """Whether a commit of it may have to outlast the process."""
        raise NotImplementedError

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

    def _save_and_watch(self) -> None:
        """Call `save`, and learn in which attributes it keeps its snapshot."""
        own, assigned, before = vars(self), set[str](), dict[str, Fingerprint]()
        # Only a subclass's `save` writes where we cannot know, and only a kept commit needs to.
        if not type(self).save.__module__.startswith("hvd.") and self._may_be_kept():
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
        self._members = frozenset(name for name in compared - changed if members_in(own[name]))
        self._constants = {
            name: before[name] if self._constants.get(name, before[name]) == before[name] else None
            for name in compared - changed
        }

    def _export(self) -> dict[str, Any]:
        """What was last saved, as a commit holds it. Collective."""
        names = sorted(self._snapshot_names & vars(self).keys() - self._exported_otherwise())
        members = {
            name: [member._as_member() for member in members_in(vars(self)[name])]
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
            for member, data in zip(members_in(getattr(self, name)), stored, strict=True):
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


def members_in(value: object) -> list[Any]:
    """The states that an attribute holds: one, or a list, tuple or dictionary of them."""
    value = list(value.values()) if isinstance(value, dict) else value
    listed = value if isinstance(value, list | tuple) else [value]
    return [item for item in listed if isinstance(item, Storable)]
