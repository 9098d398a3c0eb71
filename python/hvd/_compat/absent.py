"""The parts of Horovod that hvd does not provide, and those that need an extra."""

import importlib.util
import sys


def not_provided(module: str) -> ImportError:
    """What importing `module` raises. Libraries that probe for it catch ImportError alone."""
    return ImportError(
        f"{module} is not provided yet by hvd, which stands in for Horovod in this environment. "
        "Keep Horovod, in an environment of its own, for the jobs that need it.",
        name=module,
    )


def not_elastic(name: str, instead: str) -> NotImplementedError:
    """What calling an executor's elastic form raises."""
    return NotImplementedError(
        f"{name} is not provided yet by hvd, whose jobs on Ray and Spark have a fixed size. Use "
        f"{instead}, or start an elastic job with horovodrun."
    )


def require_extra(extra: str, library: str) -> None:
    """Raise unless `library`, which the package named as `extra` needs, is installed."""
    if not (sys.modules.get(library) or importlib.util.find_spec(library)):
        raise ModuleNotFoundError(
            f"horovod.{extra} needs {library}, which is not installed. Install hvd's `{extra}` "
            f'extra: `pip install ".[{extra}]"` in its source folder, or `pip install {library}`.',
            name=library,
        )
