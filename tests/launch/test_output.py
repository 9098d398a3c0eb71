"""From a launcher's tagged bytes to the console and the ranks' files."""

import random
import re
from pathlib import Path

import pytest

from hvd.launch import _rank
from hvd.launch._job import output
from hvd.launch._job import output as _output
from hvd.launch._mpi.tags import HYDRA, OPEN_MPI_4, OPEN_MPI_5
from hvd.launch._spec import Job

WIRE_TAGS = {
    HYDRA: "\x1d{}\x1f",
    OPEN_MPI_4: "[1,{}]<stdout>:",
    OPEN_MPI_5: "[prterun-node-77@1,{}]<stdout>: ",
}


def stream(tags, size=3, reports=None, **options):
    job = Job(["true"], size, [], 30, **options)
    return output.Stream("stdout", job, tags, lambda *report: reports.append(report))


def as_launcher_sends(tags, texts, rng):
    """The ranks' texts, cut anywhere, tagged and interleaved."""
    texts, wire = dict(texts), ""
    while texts:
        rank, length = rng.choice(list(texts)), rng.randint(1, 20)
        piece, texts[rank] = texts[rank][:length], texts[rank][length:]
        lines = re.findall(r"[^\n]*\n|[^\n]+", piece) if tags.on_every_line else [piece]
        wire += "".join(WIRE_TAGS[tags].format(rank) + line for line in lines)
        texts = {rank: text for rank, text in texts.items() if text}
    return wire.encode()


@pytest.mark.parametrize("tags", WIRE_TAGS, ids=["hydra", "open-mpi-4", "open-mpi-5"])
@pytest.mark.parametrize("seed", range(10))
def test_lines_stay_whole_however_they_are_cut(tags, seed, capsys):
    rng = random.Random(seed)
    words = ["loss", "[1,2]", "[", "é", "%s {rank}", "\r", "\n", "\n", "\\1"]
    texts = {rank: " ".join(rng.choices(words, k=60)) + "end\n" for rank in range(3)}
    report = f"{_rank.REPORT}failed -9 node\n"
    wire = as_launcher_sends(tags, texts | {1: texts[1].replace("end", report + "end")}, rng)

    reports = []
    out = stream(tags, reports=reports, output_folder="out")
    while wire:
        length = rng.randint(1, 40)
        out.receive(wire[:length])
        wire = wire[length:]
    out.receive(b"")

    assert reports == [(1, "failed", -9, "node")]
    shown = capsys.readouterr().out.split("\n")
    for rank, text in texts.items():
        tag = tags.shown.format(rank=rank, stream="stdout")
        assert "".join(s.removeprefix(tag) + "\n" for s in shown if s.startswith(tag)) == text
        assert Path(f"out/rank.{rank}/stdout").read_bytes() == text.encode()


def test_a_progress_bar_shows_before_its_line_ends(capsys, monkeypatch):
    monkeypatch.setattr(_output, "PATIENCE_SECONDS", 0)
    out = stream(HYDRA)
    for piece in (b"\x1d0\x1f10%", b"\x1d0\x1f\r20%"):
        out.receive(piece)
        out.show_overdue()
    assert capsys.readouterr().out == "[0] 10%\r20%"
    out.receive(b"\x1d1\x1fdone\nthe launcher's own\n")
    assert capsys.readouterr().out == "\n[1] done\nthe launcher's own\n"


def test_folders_sort_by_rank_and_start_empty():
    Path("out/rank.00").mkdir(parents=True)
    Path("out/rank.00/stdout").write_text("an earlier job")
    stream(HYDRA, size=11, output_folder="out")
    files = sorted(Path("out").glob("*/stdout"))
    assert [file.parent.name for file in files] == [f"rank.{rank:02}" for rank in range(11)]
    assert files[0].read_text() == ""
