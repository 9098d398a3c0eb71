"""Flags and config files, up to the job that they describe."""

import re
import shlex
from pathlib import Path

import pytest

from hvd.launch import cli
from hvd.launch._options import tuning
from hvd.launch._options.flags import make_parser, parse

CONFIG = """\
controller: gloo
params:
  fusion_threshold_mb: 32
  cycle_time_ms: 2.5
  cache_capacity: 2048
  hierarchical_allreduce: true
  hierarchical_allgather: false
  torus_allreduce: true
autotune:
  enabled: true
  log_file: log.csv
  warmup_samples: 5
  steps_per_sample: 20
  bayes_opt_max_samples: 50
  gaussian_process_noise: 0.9
timeline:
  filename: my trace.json
  mark_cycles: true
stall_check:
  enabled: false
  warning_time_seconds: 120
  shutdown_time_seconds: 240
library_options:
  mpi_threads_disable: true
  num_nccl_streams: 2
  thread_affinity: 1
  gloo_timeout_seconds: 60
logging:
  level: INFO
  with_timestamp: false
"""
FLAGS = """
--gloo --fusion-threshold-mb 32 --cycle-time-ms 2.5 --cache-capacity 2048 --hierarchical-allreduce
--no-hierarchical-allgather --torus-allreduce --autotune --autotune-log-file log.csv
--autotune-warmup-samples 5 --autotune-steps-per-sample 20 --autotune-bayes-opt-max-samples 50
--autotune-gaussian-process-noise 0.9 --timeline-filename 'my trace.json' --timeline-mark-cycles
--no-stall-check --stall-check-warning-time-seconds 120 --stall-check-shutdown-time-seconds=240
--mpi-threads-disable --num-nccl-streams 2 --thread-affinity 1 --gloo-timeout-seconds 60
--log-level INFO --log-without-timestamp
"""
VARIABLES = {
    "HOROVOD_FUSION_THRESHOLD": "33554432",
    "HOROVOD_CYCLE_TIME": "2.5",
    "HOROVOD_CACHE_CAPACITY": "2048",
    "HOROVOD_HIERARCHICAL_ALLREDUCE": "1",
    "HOROVOD_HIERARCHICAL_ALLGATHER": "0",
    "HOROVOD_TORUS_ALLREDUCE": "1",
    "HOROVOD_AUTOTUNE": "1",
    "HOROVOD_AUTOTUNE_LOG": "log.csv",
    "HOROVOD_AUTOTUNE_WARMUP_SAMPLES": "5",
    "HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE": "20",
    "HOROVOD_AUTOTUNE_BAYES_OPT_MAX_SAMPLES": "50",
    "HOROVOD_AUTOTUNE_GAUSSIAN_PROCESS_NOISE": "0.9",
    "HOROVOD_TIMELINE": "my trace.json",
    "HOROVOD_TIMELINE_MARK_CYCLES": "1",
    "HOROVOD_STALL_CHECK_DISABLE": "1",
    "HOROVOD_STALL_CHECK_TIME_SECONDS": "120",
    "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "240",
    "HOROVOD_MPI_THREADS_DISABLE": "1",
    "HOROVOD_NUM_NCCL_STREAMS": "2",
    "HOROVOD_THREAD_AFFINITY": "1",
    "HOROVOD_GLOO_TIMEOUT_SECONDS": "60",
    "HOROVOD_LOG_LEVEL": "INFO",
    "HOROVOD_LOG_HIDE_TIME": "1",
}


def job(flags, command="true"):
    return cli._describe(parse(shlex.split(f"-np 2 {flags} {command}")))[0]


def configured(data, before="", after=""):
    Path("c.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return job(f"{before} --config-file c.yaml {after}")


def test_flags_become_variables():
    assert job(FLAGS).variables == VARIABLES
    assert job("").variables == {}
    assert job("--timeline-mark-cycles --autotune-log-file x").variables == {}


def test_the_flags_for_a_slow_job_become_hvds_own_variables():
    variables = {"HVD_REPORT": "1", "HVD_TIMELINE_ALL_RANKS": "1", "HVD_STALL_STACKS": "1"}
    assert job("--report --timeline-all-ranks --stall-stacks").variables == variables
    text = "logging: {report: true}\ntimeline: {all_ranks: true}\nstall_check: {stacks: true}"
    assert configured(text).variables == variables


@pytest.mark.parametrize(
    "data",
    [
        CONFIG,
        "\ufeff# tuned\r\n\r\n" + CONFIG.replace("\n", "  # why\r\n"),
        CONFIG.replace("  ", "\t").replace(": ", ":\t"),
        CONFIG.replace("true", "Yes").replace("32", '"32"').replace("INFO", "info"),
        CONFIG.replace("  cycle", "\tcycle").replace(": ", ":\xa0"),
        CONFIG.encode("utf-16"),
        ("\ufeff" + CONFIG.replace("  ", "\t")).encode("utf-16-be"),
        CONFIG.replace("\n", " # café\n").encode("latin-1"),
    ],
    ids=["plain", "windows", "tabs", "spellings", "pasted", "utf-16", "utf-16-tabs", "latin-1"],
)
def test_a_config_file_does_the_same(data, capsys):
    described = configured(data)
    assert described.variables == VARIABLES
    assert (described.controller, capsys.readouterr().err) == ("gloo", "")


def test_flags_win_over_the_config_wherever_they_stand():
    described = configured(CONFIG, "--stall-check --mpi", "--fusion-threshold-mb 0")
    changes = {"HOROVOD_STALL_CHECK_DISABLE": "0", "HOROVOD_FUSION_THRESHOLD": "0"}
    assert described.variables == VARIABLES | changes
    assert described.controller == "mpi"


def test_empty_and_unknown_parts_of_a_config_are_passed_over(capsys):
    assert configured("").variables == {}
    text = "timeline:\nbase: &base {cycle_time_ms: 3}\nparams:\n  <<: *base\n  cache_capcity: 1\n"
    assert configured(text).variables == {"HOROVOD_CYCLE_TIME": "3"}
    assert re.search("line 5: .* Did you mean params.cache_capacity", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("params:\n  cycle_time_ms: -1\n", "line 2: params.cycle_time_ms is '-1'"),
        (
            "params:\n\n  fusion_threshold_mb: 64MB\n",
            "line 3: params.fusion_threshold_mb is '64MB'",
        ),
        ("autotune:\n  enabled: maybe\n", "line 2: autotune.enabled is 'maybe'"),
        ("timeline:\n  filename: [a, b]\n", "line 2: timeline.filename holds a list"),
        ("# note\ncontroller: nccl\n", "line 2: controller is 'nccl'"),
        ("params: 3\n", "line 1: params must hold"),
        ("- a\n", "line 1: the file must hold"),
        ("params:\n  a: 1\n b: 2\n", "line 3: this is not valid YAML"),
        ("params:\n  a: \x00\n", "line 2: this is not valid YAML"),
        (b"timeline:\n  filename: caf\xe9\n", "line 2: timeline.filename is 'caf\ufffd', which is"),
        pytest.param("- " * 2000, "line 1: this is not valid YAML", id="deep"),
    ],
)
def test_a_wrong_config_names_the_line(text, message):
    with pytest.raises(ValueError, match=re.escape(f"c.yaml, {message}")):
        configured(text)


def test_utf_16_without_its_mark_is_named_as_the_cause():
    with pytest.raises(ValueError, match=r"line 1: .*UTF-16.*Save it as UTF-8"):
        configured(CONFIG.encode("utf-16-le"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-np 0", "number of ranks is 0"),
        ("-H a:1", "2 ranks were asked for, but the hosts have 1 slots"),
        ("--cycle-time-ms -1", "--cycle-time-ms is '-1'"),
        ("--fusion-threshold-mb nan", "--fusion-threshold-mb is 'nan'"),
        ("--autotune-gaussian-process-noise 1.5", "from 0 to 1"),
        ("--log-level loud", "Give one of TRACE"),
        ("--start-timeout 0", "seconds above 0"),
        ('--mpi-args="-x \'A"', "Check its quotes"),
        ("--hostfile ''", "'': No such file"),
    ],
)
def test_wrong_flags_are_refused(flags, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        job(flags)


def test_flags_that_only_an_elastic_job_reads_are_accepted():
    flags = "--max-np 4 --reset-limit 3 --blacklist-cooldown-range 1 9 --disable-cache"
    assert job(f"{flags} --slots-per-host 2 --elastic-timeout 5") == job("")


@pytest.mark.parametrize("flags", ["", "--", "--verb", "--start-time 5", "-p22", "--mpi-args=-l"])
def test_the_command_keeps_its_own_flags(flags):
    command = "python train.py --host a --log -np 7 --auto -h -- -v"
    described = job(flags, command)
    assert (described.command, described.size) == (command.split(), 2)


def test_interfaces_add_up():
    flags = "--network-interface a --network-interface b --network-interfaces c,d"
    assert job(flags).interfaces == ["a", "b", "c", "d"]


def test_the_help_has_every_tuning_option(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    manual = make_parser().format_help()
    for option in tuning.OPTIONS:
        assert option.flags.split()[0].lstrip("-").removeprefix("no-") in manual
        assert option.key in manual
