"""What a command writes, on its way through this interpreter's mpiexec."""

import os
import random
import re
import subprocess
import sys
from pathlib import Path

from hvd.launch import _runner
from tests.harness import mpi


def test_a_flood_of_any_bytes_arrives_whole_from_ranks_that_are_then_killed(horovodrun, either):
    """It fails if this MPI mixes the ranks' streams in the middle of a frame."""
    written = {}
    for rank in range(3):
        rng = random.Random(rank)
        for name in ("stdout", "stderr"):
            written[rank, name] = rng.randbytes(300_000) + b"x" * 300_000 + b"\r50%"
            Path(f"{name}.{rank}").write_bytes(written[rank, name])
    command = """
        rank=$OMPI_COMM_WORLD_RANK
        cat stdout.$rank & cat stderr.$rank >&2
        wait; touch done.$rank
        until [ -e done.0 ] && [ -e done.1 ] && [ -e done.2 ]; do sleep 0.01; done
        [ $rank != 1 ] || kill -9 $$
    """
    result = horovodrun("-np", 3, "--output-filename", "logs", "sh", "-c", command)
    assert result.returncode == 137
    assert re.match("horovodrun: rank 1 on .* signal 9", result.stderr.splitlines()[-1])
    for (rank, name), data in written.items():
        assert Path(f"logs/rank.{rank}/{name}").read_bytes() == data


def test_the_last_words_before_an_abort_arrive(horovodrun):
    script = """
        import os, signal, subprocess
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == 1:
            # As on a busy host, the process that relays our output does not get to run.
            os.kill(os.getppid(), signal.SIGSTOP)
            subprocess.Popen(["sh", "-c", f"sleep 0.1; kill -CONT {os.getppid()}"])
            os.write(2, b"last words\\n")
            MPI.COMM_WORLD.Abort(4)
        MPI.COMM_WORLD.Barrier()
    """
    result = horovodrun("-np", 2, script=script)
    assert result.returncode != 0
    assert "last words" in result.stderr


def test_an_unfinished_line_shows_while_its_rank_runs_and_a_late_one_after(horovodrun):
    command = r"printf '10%%\r20%%'; read word; (sleep 0.2; echo late) &"
    process = horovodrun.start("-np", 1, "sh", "-c", command, stdin=subprocess.PIPE)
    shown = b""
    while not shown.endswith(b"10%\r20%"):
        piece = os.read(process.stdout.fileno(), 100)
        assert piece
        shown += piece
    result = horovodrun.finish(process, "go\n")
    assert (result.returncode, result.stdout, result.stderr) == (0, "late\n", "")


def test_a_command_has_a_terminal_where_mpiexec_gives_one(horovodrun):
    source = "import os; print('terminals:', os.isatty(1), os.isatty(2))"
    direct = mpi.run([*mpi.python_on(1), "-c", source])
    assert "terminals:" in direct.stdout
    assert horovodrun("-np", 1, sys.executable, "-c", source).stdout.endswith(direct.stdout)


def test_output_that_mpi_args_send_to_a_file_is_plain_there(horovodrun):
    words = "--output-filename out" if _runner.is_open_mpi() else "-outfile-pattern out.%r"
    result = horovodrun("-np", 1, f"--mpi-args={words}", "sh", "-c", "echo plain; exit 3")
    assert result.returncode == 3
    assert "plain\n" in [file.read_text() for file in Path().rglob("*") if file.is_file()]
