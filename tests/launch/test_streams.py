"""Standard input, output and error of every kind, and children that hold them."""

import fcntl
import os
import random
import subprocess
import termios
from pathlib import Path

import pytest

from tests.launch.watching import await_true


def opened(kind, data):
    """A descriptor from which `data` can be read."""
    Path("input").write_bytes(data)
    if kind == "file":
        return open("input", "rb")
    reader, writer = os.pipe()
    os.set_blocking(reader, kind == "pipe")
    subprocess.run(["sh", "-c", "cat input &"], stdout=writer, check=True)
    os.close(writer)
    return open(reader, "rb")


@pytest.mark.parametrize("kind", ["file", "non-blocking pipe"])
def test_each_job_takes_only_the_input_that_it_reads(horovodrun, either, kind):
    """As in `while read name; do horovodrun ...; done`. Only rank 0 gets any."""
    data = random.Random(0).randbytes(1_000_000)
    with opened(kind, data) as source:
        for command in ("true", "head -c 100001 >first.$OMPI_COMM_WORLD_RANK", "cat >>rest"):
            result = horovodrun("-np", 2, "sh", "-c", command, stdin=source)
            assert (result.returncode, result.stderr) == (0, "")
    parts = [Path(name).read_bytes() for name in ("first.0", "first.1", "rest")]
    assert parts == [data[:100_001], b"", data[100_001:]]


@pytest.mark.parametrize("kind", ["file", "pipe"])
def test_a_restarted_job_reads_its_input_again(horovodrun, either, kind):
    data = random.Random(0).randbytes(200_000)
    command = "[ -e first ] || { head -c 50000 >first; exit 1; }; cat >second"
    flags = (either, "--min-np", 1, "--blacklist-cooldown-range", 1, 1)
    with opened(kind, data) as source:
        assert horovodrun(*flags, "sh", "-c", command, stdin=source).returncode == 0
    assert Path("second").read_bytes() == data


def test_a_job_reads_its_terminal_only_in_the_foreground(horovodrun):
    shell = """if True:
        import os, subprocess, sys, time
        command = ["sh", "-c", "touch started; read line; echo job read $line"]
        launch = [sys.executable, "-m", "hvd.launch", "-np", "1", *command]
        job = subprocess.Popen(launch, preexec_fn=os.setpgrp)
        while not os.path.exists("started"):
            time.sleep(0.02)
        time.sleep(0.5)
        print("shell read", os.read(0, 100).decode(), flush=True)
        os.tcsetpgrp(0, job.pid)
        sys.exit(job.wait())
    """

    def take_terminal():
        os.setsid()
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal, "rb") as source:
        keys.write(b"one\ntwo\n")
        result = horovodrun(program=("-c", shell), stdin=source, preexec_fn=take_terminal)
    assert result.returncode == 0
    assert "shell read one" in result.stdout
    assert "job read two" in result.stdout


def test_closed_streams_count_as_empty(horovodrun):
    command = ("sh", "-c", "cat && echo out && echo err >&2 && exit 3")
    flags = ("-np", 1, "--output-filename", "logs")
    result = horovodrun(*flags, *command, preexec_fn=lambda: os.closerange(0, 3))
    assert result.returncode == 3
    assert [Path("logs/rank.0", name).read_text() for name in ("stdout", "stderr")] == [
        "out\n",
        "err\n",
    ]


def test_the_input_that_nohup_leaves_counts_as_empty(horovodrun):
    with open(os.devnull, "wb") as unreadable:
        assert horovodrun("-np", 1, "cat", stdin=unreadable).returncode == 0


def test_output_that_does_not_block_waits_for_its_reader(horovodrun):
    def unblock():
        os.set_blocking(1, False)
        os.set_blocking(2, False)
        fcntl.fcntl(1, fcntl.F_SETPIPE_SZ, 1)

    command = ("sh", "-c", "seq 20000; exit 3")
    process = horovodrun.start("-np", 1, *command, preexec_fn=unblock)
    await_true(lambda: any(fcntl.ioctl(process.stdout, termios.FIONREAD, bytes(4))))
    result = horovodrun.finish(process)
    assert result.returncode == 3
    numbers = [line.split()[-1].rpartition(":")[2] for line in result.stdout.splitlines()]
    assert numbers == [str(number + 1) for number in range(20000)]


def test_a_full_disk_ends_no_training_but_shows_in_the_status(horovodrun):
    Path("logs/rank.0").mkdir(parents=True)
    Path("logs/rank.0/stdout").symlink_to("/dev/full")
    command = ("sh", "-c", "echo one; sleep 0.5; echo two; touch trained")
    result = horovodrun("-np", 1, "--output-filename", "logs", *command)
    assert (result.returncode, Path("trained").exists()) == (1, True)
    assert "two" in result.stdout
    assert result.stderr.count("logs/rank.0/stdout: No space left on device") == 1


def test_a_tilde_means_the_home_folder(horovodrun):
    Path("home").mkdir()
    Path("home/config").write_text("timeline:\n  filename: ~/trace.json\n")
    home = os.path.abspath("home")
    flags = ("-np", 1, "--output-filename=~/logs", "--config-file=~/config")
    assert horovodrun(*flags, "printenv", "HOROVOD_TIMELINE", env={"HOME": home}).returncode == 0
    assert Path("home/logs/rank.0/stdout").read_text() == f"{home}/trace.json\n"
    assert not Path("~").exists()


def test_a_child_outlives_a_job_that_succeeds_and_may_still_print(horovodrun, either):
    """Such as an upload of the results."""
    upload = "until [ -e go ]; do sleep 0.05; done; echo progress && touch uploaded"
    try:
        result = horovodrun("-np", 2, "sh", "-c", f"[ $OMPI_COMM_WORLD_RANK = 0 ] || ({upload}) &")
    finally:
        Path("go").touch()
    assert result.returncode == 0
    await_true(Path("uploaded").exists)


def test_a_child_that_ignores_sigterm_ends_with_a_rank_that_fails(horovodrun, either):
    command = "trap '' TERM; sleep 600 & exit 3"
    assert horovodrun("-np", 1, "sh", "-c", command).returncode == 3
    assert horovodrun.leftovers() == []


def test_a_restart_ends_the_children_that_it_will_start_again(horovodrun):
    Path("hosts").write_text("localhost:1")
    script = """
        import subprocess, time
        import hvd
        hvd.init()
        if hvd.size() == 1:
            subprocess.Popen(["sleep", "600"])
            open("hosts", "a").write("\\nlocalhost:2")

        @hvd.elastic.run
        def train(state):
            while hvd.size() == 1:
                state.commit()
                time.sleep(0.05)

        train(hvd.elastic.ObjectState(step=0))
    """
    flags = ("--mpi", "-np", 1, "--host-discovery-script", "cat hosts")
    result = horovodrun(*flags, script=script)
    assert (result.returncode, horovodrun.leftovers()) == (0, [])


def test_a_ranks_text_never_passes_for_mpiexecs(horovodrun, either):
    text = f"old log: [1,1]<stdout>: loss 3\n[1] loss 2\n{'-' * 74}\nafter the rule\n"
    Path("text").write_text(text)
    command = "[ $OMPI_COMM_WORLD_RANK = 1 ] || { cat text; cat text >&2; }"
    assert horovodrun("-np", 2, "--output-filename", "logs", "sh", "-c", command).returncode == 0
    assert [file.read_text() for file in sorted(Path("logs").glob("*/*"))] == [text, text, "", ""]
