"""hvd-bench's entry point: runs the sweep on every rank, and reports from rank 0."""

import argparse
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from hvd import _collectives, _core, _runtime
from hvd._arrays import gpu
from hvd._bootstrap import MpiBootstrap
from hvd._core import __version__
from hvd.bench import _arrays, _options, _report
from hvd.bench._arguments import output_problem
from hvd.bench._console import refuse, say
from hvd.bench._measure import Row, measure
from hvd.bench._workloads import Workload
from hvd.exceptions import HorovodInternalError


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 if an element was wrong, and 2 for what cannot be run here."""
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] == "links":
        from hvd.bench import _links

        return _links.main(argv[1:])
    options = _options.parse(argv)
    _runtime.init()
    own_problem = _choose_device(options) or (_problem(options) if _runtime.rank() == 0 else None)
    problem = next(filter(None, _collectives.allgather_object(own_problem)), None)
    if problem:
        return refuse(problem, _runtime.rank())

    rank, settings = _runtime.rank(), _runtime.require_world("hvd-bench").settings
    options.algorithm = options.algorithm or [settings.algorithm]
    options.gpu = options.gpu or [None if options.device == "cpu" else settings.gpu]
    setup = _setup(options)
    title = "hvd {version}, {ranks} ranks on {hosts} host(s), {mpi}, {vector_path}".format(**setup)
    if options.device != "cpu":
        title += ", {device}".format(**setup)
    say(f"# {title}")
    rows: list[Row] = []
    try:
        for row in _sweep(options):
            rows.append(row)
    except HorovodInternalError as error:
        if options.device == "cpu":
            raise
        problem = str(error)  # such as why NCCL cannot serve these ranks
    if rank == 0:
        _conclude(options, setup, title, rows)
    if problem:
        return refuse(problem, rank)
    _collectives.barrier()
    return 1 if _count_wrong(rows) else 0


def _count_wrong(rows: Sequence[Row]) -> int:
    return sum(t.wrong or 0 for row in rows for t in (row.out_of_place, row.in_place) if t)


def _conclude(
    options: argparse.Namespace, setup: dict[str, Any], title: str, rows: Sequence[Row]
) -> None:
    if len({row.gpu for row in rows}) > 1:
        print(_report.comparison(rows), flush=True)
    if options.check and rows:
        wrong = _count_wrong(rows)
        print(f"#\n# Wrong elements: {wrong} {'FAILED' if wrong else 'OK'}", flush=True)
    if options.json:
        _report.write_json(options.json, setup, rows)
    if options.plot and rows:
        _report.plot(options.plot, title, rows)


def _choose_device(options: argparse.Namespace) -> str | None:
    """Narrow `options.device` to this rank's own GPU, or say why not."""
    try:
        if options.device == "cuda":
            options.device = _arrays.choose_gpu(_runtime.local_rank())
    except LookupError as error:
        return f"--device cuda on rank {_runtime.rank()}: {error}"
    return None


def _problem(options: argparse.Namespace) -> str | None:
    """What would otherwise come to light only after the measuring."""
    if options.root >= _runtime.size():
        return f"-r {options.root} is no rank; there are {_runtime.size()}"
    if options.mpi and not _runtime.mpi_enabled():
        return "--mpi needs an MPI library, and a job that its launcher started"
    return output_problem(options.json, options.plot)


def _setup(options: argparse.Namespace) -> dict[str, Any]:
    world = _runtime.require_world("hvd-bench")
    mpi = "TCP" if _runtime.gloo_enabled() else "no MPI"
    if isinstance(world.bootstrap, MpiBootstrap):
        mpi = world.bootstrap.library()
    path = world.settings.vector_path
    device = options.device
    staged = device != "cpu" and (options.gpu == ["off"] or not gpu.is_built())
    return {
        "version": __version__,
        "ranks": _runtime.size(),
        "hosts": len(world.host_sizes),
        "mpi": mpi,
        "vector_path": _core.vector_paths()[0] if path == "auto" else path,
        "device": "cuda through host memory" if staged else device.partition(":")[0],
    }


def _sweep(options: argparse.Namespace) -> Iterator[Row]:
    sections = itertools.product(options.gpu, options.collective, options.algorithm)
    for setting, collective, algorithm in sections:
        _restart_with(algorithm, setting)
        say(_report.heading(collective, algorithm, setting, options.mpi))
        ops = options.op if collective in ("allreduce", "reducescatter") else [None]
        root = options.root if collective == "broadcast" else None
        for dtype, op, size in itertools.product(options.datatype, ops, options.sizes):
            workload = Workload(collective, dtype, op, root, size, options.device)
            if workload.elements > 0:
                row = measure(workload, algorithm, setting, options)
                say(_report.line(row))
                yield row


def _restart_with(algorithm: str, gpu_setting: str | None) -> None:
    """Unless hvd runs with these already."""
    settings = _runtime.require_world("hvd-bench").settings
    wanted = algorithm, gpu_setting or settings.gpu
    if wanted != (settings.algorithm, settings.gpu):
        _runtime.shutdown()
        os.environ["HVD_ALGORITHM"], os.environ["HVD_GPU"] = wanted
        _runtime.init()
