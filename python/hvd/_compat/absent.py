"""The parts of Horovod that hvd does not provide."""


def not_provided(module: str) -> ImportError:
    """What importing `module` raises. Libraries that probe for it catch ImportError alone."""
    return ImportError(
        f"{module} is not provided yet by hvd, which stands in for Horovod in this environment. "
        "Keep Horovod, in an environment of its own, for the jobs that need it.",
        name=module,
    )
