"""The wording of errors, which always opens with the operation and the rank."""

NOT_INITIALIZED = "Horovod has not been initialized; call hvd.init() first."

_rank: int | None = None


def set_rank(rank: int | None) -> None:
    """Tell the layers below `init` who this process is; None after `shutdown`."""
    global _rank
    _rank = rank


def require_rank(operation: str, error: type[Exception] = ValueError) -> int:
    """This process's rank, or an `error` that tells the caller of `operation` to initialise."""
    if _rank is None:
        raise error(f"{operation}: {NOT_INITIALIZED}")
    return _rank


def explain(operation: str, problem: str) -> str:
    where = "" if _rank is None else f" on rank {_rank}"
    return f"{operation}{where}: {problem}"
