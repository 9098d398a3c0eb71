"""The schedulers and gradient scalers that a script keeps outside its state, carried with it.

Left alone, one would start again in a new process, and be ahead of the commit in an old one.
Only those count that exist when `run` is called: what the function builds, it builds each time.
"""

import contextlib
import copy
import gc
import itertools
import numbers
import os
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hvd import _collectives, _runtime
from hvd._common import explain
from hvd._runtime import recovery
from hvd.torch import _patches

# Only the first of these has its constructor called by its subclasses.
_SCHEDULERS = (
    lr_scheduler.LRScheduler,
    lr_scheduler.ChainedScheduler,
    lr_scheduler.ReduceLROnPlateau,
    lr_scheduler.SequentialLR,
)
_KINDS = *_SCHEDULERS, _patches.GradScaler

# Its optimizer's name in the state, its class, and how many such were built after it.
_Key = tuple[str, str, int]
_Snapshot = dict[_Key, tuple[dict[str, Any], list[Any]]]  # its values, and its optimizer's rates

_built: WeakValueDictionary[int, Any] = WeakValueDictionary()
_numbers = itertools.count()


class Followers:
    """One TorchState's. A commit has a snapshot for each call of `run`, known by its place."""

    def __init__(self) -> None:
        self._objects: dict[_Key, Any] = {}
        self._place = self._script = ""
        self._snapshot: _Snapshot = {}
        self._earlier: dict[str, _Snapshot] = {}
        self._ahead: dict[str, _Snapshot] = {}  # of calls that a restarted script has yet to reach
        # Of schedulers that the function builds: where they begin in `_built`, and their steps.
        self._since = 0
        self._steps: dict[tuple[str, str], int] = {}
        self._watching = contextlib.ExitStack()  # from a resumption to the next commit

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Followers, ()

    def find(self, values: Mapping[str, object], describe: Callable[[], Any]) -> None:
        """As `run` is called. `values` are those that the state restores itself."""
        if self._objects:
            self.save()
            self._earlier[self._place] = self._snapshot
        self._objects, self._since = _followers_of(values), next(_numbers)
        if self._objects:
            self._place, self._script = describe().place, describe().script
        for key, (fields, rates) in self._ahead.pop(self._place, {}).items():
            if (follower := self._objects.get(key)) is not None:
                _write(follower, fields)
                for group, rate in zip(_groups(follower), rates, strict=False):
                    group["lr"] = group["lr"] if rate is None else rate  # its constructor set that
        self.save()

    def save(self) -> None:
        self._snapshot = {key: (_read(each), _rates(each)) for key, each in self._objects.items()}

    def restore(self) -> None:
        for key in self._objects.keys() & self._snapshot.keys():
            _write(self._objects[key], self._snapshot[key][0])

    def sync(self) -> None:
        self.save()
        self._snapshot = _collectives.broadcast_object(self._snapshot)
        self.restore()

    def export(self, values: Mapping[str, object]) -> dict[str, Any]:
        if steps := self._rebuilt_steps(values):
            self._watching.close()
            self._steps = steps
        own = {self._place: self._snapshot} if self._objects else {}
        calls = self._earlier | self._ahead | own
        return {"calls": calls, "last": self._place, "script": self._script, "steps": self._steps}

    def adopt(self, stored: dict[str, Any] | None, values: Mapping[str, object]) -> None:
        """Make what `export` returned the last thing saved. Earlier releases stored nothing."""
        if stored is None:
            self._check_no_schedule()
            return
        self._since, self._steps = next(_numbers), stored["steps"]
        self._watch_rebuilt(values)
        calls = dict(stored["calls"])
        is_edited = self._place not in calls and stored["script"] != self._script
        if self._objects and is_edited:
            calls[self._place] = calls.pop(stored["last"], {})
        self._snapshot = calls.pop(self._place, self._snapshot)
        self._ahead = {place: each for place, each in calls.items() if place not in self._earlier}

    def _rebuilt_steps(self, values: Mapping[str, object]) -> dict[tuple[str, str], int]:
        found = _followers_of(values, self._since).items()
        return {key[:2]: getattr(each, "last_epoch", 0) for key, each in found if not key[2]}

    def _watch_rebuilt(self, values: Mapping[str, object]) -> None:
        """Look at the next step, by when the function has had its chance to bring them forward.

        No error, since a function may mean to start a schedule again, as in each epoch.
        """
        committed = dict(self._steps)

        def look(*_: object) -> None:
            for (optimizer, kind), step in self._rebuilt_steps(values).items() if committed else ():
                if step < (before := committed.pop((optimizer, kind), 0)) and _runtime.rank() == 0:
                    problem = (
                        f"the {kind} of {optimizer!r} was at step {before}, and is at step {step} "
                        "now that the function has built it again. To have it go on, build it "
                        "before elastic.run."
                    )
                    warnings.warn(explain("step", problem), stacklevel=2)

        self._watching.close()
        if committed:
            self._watching.enter_context(register_optimizer_step_pre_hook(look))

    def _check_no_schedule(self) -> None:
        for optimizer, kind, _ in self._objects:
            if optimizer and os.environ.get("HVD_RESUME") != "1":
                problem = (
                    f"the commit is an earlier release's, and lacks the {kind} of {optimizer!r}, "
                    "whose schedule would start again. Bring that to the commit's step, or accept "
                    "it, and set HVD_RESUME=1."
                )
                raise ValueError(explain("elastic.run", problem))


def _followers_of(values: Mapping[str, object], since: int = 0) -> dict[_Key, Any]:
    # A wrapped optimizer shares its groups with the original, on which a scheduler may be built.
    names = {id(v.param_groups): name for name, v in values.items() if isinstance(v, Optimizer)}
    found: dict[_Key, Any] = {}
    later: Counter[tuple[str, str]] = Counter()
    known = set(map(id, values.values()))
    for each in reversed([each for number, each in _built.items() if number >= since]):
        if isinstance(each, _SCHEDULERS):
            name = names.get(id(_groups(each)))
        else:
            name = "" if names and each.is_enabled() else None
        if name is not None and id(each) not in known:
            known.add(id(each))
            kind = name, type(each).__qualname__
            found[(*kind, later[kind])] = each
            later[kind] += 1
    return found


def _groups(follower: Any) -> Sequence[dict[str, Any]]:
    return getattr(getattr(follower, "optimizer", None), "param_groups", ())


def _rates(follower: Any) -> list[Any]:
    return [group["lr"] if _is_plain(group.get("lr", ...)) else None for group in _groups(follower)]


def _read(follower: Any) -> dict[str, Any]:
    """Not a scheduler's state dict, which may hold another scheduler, and so its optimizer."""
    if not isinstance(follower, _SCHEDULERS):
        return dict(follower.state_dict())
    return copy.deepcopy({name: v for name, v in vars(follower).items() if _is_plain(v)})


def _write(follower: Any, fields: dict[str, Any]) -> None:
    if isinstance(follower, _SCHEDULERS):
        vars(follower).update(copy.deepcopy(fields))
    else:
        follower.load_state_dict(fields)


def _is_plain(value: object) -> bool:
    if type(value) in (dict, Counter):
        return all(map(_is_plain, value.items()))  # type: ignore[attr-defined]
    if type(value) in (list, tuple, set):
        return all(map(_is_plain, value))  # type: ignore[call-overload]
    return value is None or isinstance(value, numbers.Number | str)


def _note(construct: Callable[..., None], follower: Any, *args: Any, **kwargs: Any) -> None:
    construct(follower, *args, **kwargs)
    _built[next(_numbers)] = follower


def _forget_unfinished_steps() -> None:
    """A scaler that was between `unscale_` and `update` would refuse the next step."""
    for each in _built.values():
        getattr(each, "_per_optimizer_states", {}).clear()


for _kind in _KINDS:
    _patches.wrap(_kind, "__init__", _note)
if "HVD_COMMIT_DIR" in os.environ or "HOROVOD_ELASTIC" in os.environ:  # for a late import of hvd
    _built.update((next(_numbers), x) for x in gc.get_objects() if issubclass(type(x), _KINDS))
recovery.fresh_starts.append(_forget_unfinished_steps)
