"""Noticing Horovod itself in this environment. pip lets two distributions write the same files."""

import importlib.util
import sysconfig
import warnings
from pathlib import Path

API_VERSION = "0.28.1"  # the release of Horovod whose API hvd provides

# Under `horovod/`, a file that Horovod has and hvd has not: since 0.20, and before.
_TELLTALES = ("runner/gloo_run.py", "run/gloo_run.py")
_REINSTALL = "install hvd again, with pip's --force-reinstall --no-deps."


def find_conflict() -> str | None:
    """What is wrong with the `horovod` package, with the mend; or None. Imports none of it."""
    spec = importlib.util.find_spec("horovod")
    folders = list(spec.submodule_search_locations or ()) if spec else []
    for folder in [*map(Path, folders), Path(sysconfig.get_path("platlib"), "horovod")]:
        if any((folder / name).exists() for name in _TELLTALES):
            return (
                f"Horovod's own files are in {folder}, and mix with hvd's or hide them. "
                f"Run `pip uninstall horovod`, then {_REINSTALL}"
            )
    if spec is None or spec.origin is None:
        return f"the `horovod` package is gone, as uninstalling Horovod leaves it; {_REINSTALL}"
    return None


def warn_of_conflict() -> None:
    """Explain the failure that is about to come, if one of Horovod's own modules is loading."""
    if conflict := find_conflict():
        warnings.warn(conflict, RuntimeWarning, stacklevel=2)
