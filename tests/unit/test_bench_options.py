"""hvd-bench's flags, and its wording of hosts and sizes."""

import os

import pytest

from hvd.bench import _hosts, _options, _results
from hvd.bench._arguments import output_problem
from hvd.bench._parser import UsageError

# Each of nccl-tests' flags, with a value that is accepted.
NCCL_TESTS = """
    t nthreads 1, g ngpus 1, b minbytes 8, e maxbytes 1G, i stepbytes 2M, f stepfactor 2,
    o op prod, d datatype half, r root all, n iters 3, w warmup_iters 1, m agg_iters 4,
    N run_cycles 0, a average 3, I per_iter_timing 1, K per_iter_skip 2, p parallel_init 1,
    c check 0, z blocking 3, y stream_null 1, G cudagraph 0, C report_cputime 1,
    R local_register 2, x cta_policy 1, D device_implementation 0, H host_rma_implementation 0,
    V device_cta_count 16, S report_timestamps 1, J output_file r.json, T timeout 9, M memory 0,
    u unalign 1, U tuning 0
"""


def parse(flags):
    return _options.parse(flags.split())


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ("-b 1.5K -e 6KiB -f 2", [1536, 3072, 6144]),
        ("-b 8 -e 30 -i 10", [8, 18, 28]),
        ("-b 1G", [1 << 30]),
        ("-b 0 -e 4 -f 2", [0, 1, 2, 4]),
        ("-b 1M -e 3M -f 1", [1 << 20, 2 << 20, 3 << 20]),
        ("-b 8 -e 32 -f 2 -i 1", [8, 16, 32]),
        ("-b 8 -e 10 -f 0 -i 1", [8, 9, 10]),
        ("-b 8 -e 8 -i 0", [8]),
        ("-b8 --maxbytes=16 --stepf 2", [8, 16]),
    ],
)
def test_sizes(flags, sizes):
    assert parse(flags).sizes == sizes


@pytest.mark.parametrize("entry", [" ".join(entry.split()) for entry in NCCL_TESTS.split(",")])
def test_each_flag_of_nccl_tests_is_read_in_both_spellings(entry):
    short, long, value = entry.split()
    assert parse(f"-{short} {value}") == parse(f"--{long} {value}") == parse(f"-{short}{value}")
    assert parse(f"-{short} {value}") != parse("")


def test_the_names_of_nccl_tests():
    options = parse("all_reduce_perf,all_gather,reduce_scatter,alltoall_perf,send,recv -d Half")
    assert options.collective == ["allreduce", "allgather", "reducescatter", "alltoall", "sendrecv"]
    assert options.datatype == ["float16"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-b 1X", "'1X' is no size"),
        ("-b 0.5", "'0.5' is no size"),
        ("-T 9999999999", "from 0 to 2147483647"),
        ("-J r.json links", "`links` comes first"),
        ("-b 2K -e 1K", "-b 2048 is above -e 1024"),
        ("-i 1", "over 10,000 sizes"),
        ("-i 0", "over 10,000 sizes"),
        ("-d float32,real", "no list of int8"),
        ("--gpu auto", "--gpu needs --device cuda"),
        ("--device cuda --gpu 0", "no list of auto, no-ipc, off, nccl"),
        ("-I 1 -K 20", "-K 20 leaves none of -n 20"),
        ("-t 2", "-t/--nthreads must be 1, not 2: a rank is one process"),
        ("--cudagraph 10", "-G/--cudagraph must be 0, not 10: .* CUDA graph"),
        ("-d f8e4m3", "-d/--datatype: no f8e4m3: hvd does not reduce 8-bit floats"),
        ("hypercube_perf", "no hypercube: hvd has no such collective"),
        ("-Q 1", "^there is no flag -Q; see `hvd-bench --help`$"),
        ("--gpus=8 reduce", "^there is no flag --gpus;"),
        ("-np 4", "^there is no flag -np;"),
        ("-op sum", "^there is no flag -op; see --op$"),
        ("--m 1", "ambiguous option: --m "),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(UsageError, match=message):
        parse(flags)


def test_outputs_are_judged_by_the_rights_that_they_need(tmp_path, monkeypatch):
    kept = tmp_path / "kept.json"
    kept.touch()
    monkeypatch.setattr(os, "access", lambda path, _: path not in ("/dev", str(kept)))
    assert output_problem("/dev/null", None) is None
    assert "read-only" in output_problem("/dev/r.json", None)
    assert "read-only" in output_problem(str(kept), None)
    assert "a folder that exists" in output_problem(f"{kept}/r.json", None)


def test_hundreds_of_hosts_take_a_few_lines():
    names = [f"node{n:03}.lan" for n in range(1, 301) if n != 128] + ["gpu9", "gpu10", "gpu"]
    hosts = {name: range(8) for name in names} | {"login": [0], "a9": [0], "a10": [0]}
    assert _hosts.lines(hosts) == [
        "Hosts with 8 ranks: node[001-127, 129-300].lan, gpu9, gpu10, gpu",
        "Hosts with 1 rank: login, a[9-10]",
    ]


def test_sizes_in_words():
    texts = [_results.size_text(size) for size in (8, 1023, 1536, 2 << 20, 1 << 40)]
    assert texts == ["8 B", "1023 B", "1.5 KiB", "2 MiB", "1 TiB"]
