"""nccl-tests' names, and those of its flags that set up or report on what hvd does not have."""

import argparse
from typing import NamedTuple

SYNONYMS = {
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "send": "sendrecv",
    "recv": "sendrecv",
}
ABSENT = {
    "f8e4m3": "hvd does not reduce 8-bit floats; uint8 moves the same bytes",
    "f8e5m2": "hvd does not reduce 8-bit floats; uint8 moves the same bytes",
    "hypercube": "hvd has no such collective; allgather gives the same result",
    "alltoallv": "only equal parts are timed, by alltoall",
    "commops": "only collectives are timed, and not the making of communicators",
}


class _Idle(NamedTuple):
    flags: tuple[str, ...]
    only: int | None  # the one value that is accepted; None if no value would change anything
    reason: str


_ONE_EACH = "a rank is one process with at most one GPU. Start a rank for each, with mpirun -n"
_IDLE = (
    _Idle(("-t", "--nthreads"), 1, _ONE_EACH),
    _Idle(("-g", "--ngpus"), 1, _ONE_EACH),
    _Idle(("-G", "--cudagraph"), 0, "hvd's calls cannot be captured in a CUDA graph"),
    _Idle(("-D", "--device_implementation"), 0, "hvd has no kernels on NCCL's device API"),
    _Idle(("-H", "--host_rma_implementation"), 0, "hvd makes no one-sided NCCL calls"),
    _Idle(("-M", "--memory", "--memory_report"), 0, "hvd-bench does not measure GPU memory"),
    _Idle(("-U", "--tuning"), 0, "hvd-bench does not see what NCCL chooses; set NCCL_DEBUG=INFO"),
    _Idle(("-p", "--parallel_init"), None, "a rank has one communicator to start"),
    _Idle(("-y", "--stream_null"), None, "calls are made on the current stream"),
    _Idle(("-R", "--local_register"), None, "hvd registers no buffers with NCCL"),
    _Idle(("-x", "--cta_policy"), None, "hvd sets no CTA policy"),
    _Idle(("-V", "--device_cta_count"), None, "it serves only -D"),
)


def own_name(name: str) -> str:
    """`all_reduce_perf` is allreduce, and `half` is float16."""
    name = name.removesuffix("_perf").replace("_", "")
    return SYNONYMS.get(name, name)


def add_idle_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("flags of nccl-tests that do nothing here")
    for idle in _IDLE:
        verdict = "ignored" if idle.only is None else f"only {idle.only}"
        group.add_argument(*idle.flags, type=int, metavar="N", help=f"{verdict}: {idle.reason}")


def review_idle_flags(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[str]:
    """Refuses a value that would change the measurement. Returns a note on each that is ignored."""
    notes = []
    for idle in _IDLE:
        short, long, *_ = idle.flags
        value = getattr(options, long.removeprefix("--"))
        if idle.only is not None and value not in (None, idle.only):
            parser.error(f"{short}/{long} must be {idle.only}, not {value}: {idle.reason}")
        if idle.only is None and value:
            notes.append(f"{short}/{long} {value} is ignored: {idle.reason}")
    return notes
