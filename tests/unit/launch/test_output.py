"""From the frames in mpiexec's stream to the console and the ranks' files."""

import random
from pathlib import Path

import pytest

from hvd.launch._job import output
from hvd.launch._rank import Event, Frame
from hvd.launch._rank.frames import FRAME_BYTES
from hvd.launch._spec import JobSpec

FAILURE = Frame(Event.FAILED, 1, b"-9 node")


def receiver(size=3, is_relayed=True, **options):
    job = JobSpec(["true"], size, [], 30, **options)
    return output.Output(job, "[{rank}] ", is_relayed)


def printed(rank, text):
    return Frame(Event.STDOUT, rank, text).encode()


def deliver(wire, out, rng):
    while wire:
        length = rng.randint(1, 2 * FRAME_BYTES)
        out.receive(Event.STDERR, wire[:length])
        wire = wire[length:]
    out.end()


@pytest.mark.parametrize("prefix", [b"", b"[1,0]<stderr>:"], ids=["plain", "tagged-by-mpiexec"])
@pytest.mark.parametrize("seed", range(10))
def test_lines_stay_whole_however_they_are_cut(prefix, seed, capsysbinary):
    rng = random.Random(seed)
    words = [b"loss", b"[1,2]", "é".encode(), b"%s {rank}", b"\r", b"\n", b"\n", b"\\1", b"\0\xff"]
    words.append(FAILURE.encode())  # as a horovodrun within the job might show it
    texts = {rank: b" ".join(rng.choices(words, k=60)) + b"end\n" for rank in range(3)}
    unsent, sent = dict(texts), [FAILURE.encode()]
    while unsent:
        rank, length = rng.choice(list(unsent)), rng.choice([1, 7, 20, 1000])
        sent.append(printed(rank, unsent[rank][:length]))
        unsent[rank] = unsent[rank][length:]
        unsent = {rank: text for rank, text in unsent.items() if text}
    lines = [prefix + frame for frame in b"".join(sent).splitlines(keepends=True)]
    lines.insert(rng.randrange(len(lines)), b"mpiexec's own\n")

    received = receiver(output_folder="out")
    deliver(b"".join(lines), received, rng)

    assert received.reports == [FAILURE]
    out, err = capsysbinary.readouterr()
    assert err == b"mpiexec's own\n"
    for rank, text in texts.items():
        tag = b"[%d] " % rank
        own = [line.removeprefix(tag) for line in out.split(b"\n") if line.startswith(tag)]
        assert b"\n".join(own) + b"\n" == text
        assert Path(f"out/rank.{rank}/stdout").read_bytes() == text


def test_frames_have_one_size():
    for length in range(3 * FRAME_BYTES):
        assert set(map(len, printed(7, bytes(length)).splitlines(keepends=True))) == {FRAME_BYTES}


@pytest.mark.parametrize("seed", range(10))
def test_output_that_is_not_relayed_loses_only_the_reports(seed, capsys):
    out = receiver(is_relayed=False)
    wire = b"10%\r\x1e20%" + FAILURE.encode() + b"\r30%\n"
    deliver(wire, out, random.Random(seed))
    assert (out.reports, capsys.readouterr().err) == ([FAILURE], "10%\r\x1e20%\r30%\n")


def test_a_progress_bar_shows_before_its_line_ends(capsys, monkeypatch):
    monkeypatch.setattr(output, "LINE_WAIT_SECONDS", 0)
    out = receiver()
    for piece in (b"10%", b"\r20%"):
        out.receive(Event.STDERR, printed(0, piece))
        out.show_overdue()
    assert capsys.readouterr().out == "[0] 10%\r20%"
    out.receive(Event.STDERR, printed(1, b"done\n"))
    out.receive(Event.STDOUT, b"the launcher's own\n")
    assert capsys.readouterr().out == "\n[1] done\nthe launcher's own\n"


def test_folders_sort_by_rank_and_start_empty():
    Path("out/rank.00").mkdir(parents=True)
    Path("out/rank.00/stdout").write_text("an earlier job")
    receiver(size=11, output_folder="out")
    files = sorted(Path("out").glob("*/stdout"))
    assert [file.parent.name for file in files] == [f"rank.{rank:02}" for rank in range(11)]
    assert files[0].read_text() == ""
