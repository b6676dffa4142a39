"""The records of many ranks, from several machines, make one short report."""

import json

from programs import command_line

from gradsleuth.facts.findings import Finding, Place, Severity, Summary
from gradsleuth.facts.ranks import format_ranks
from gradsleuth.record import writer


def machine(folder, ranks, monkeypatch, world=64):
    folder.mkdir()
    monkeypatch.chdir(folder)
    writer.begin_run(folder, ["torchrun", "train.py"], ["loop/missing-step"], [])
    writer.Writer(folder).begin()  # This record stands for the launcher's process.
    place = Place(str(folder / "train.py"), 7)
    finding = Finding("loop/missing-step", Severity.ERROR, "m", "f", 3, f"loop/missing-step@{place.file}:7", place)
    for rank in ranks:
        process = writer.Writer(folder)
        process.rank(rank, world)
        process.findings([finding] if 30 <= rank < 35 else [])
        process.status(Summary(9, 9, ending="crashed") if rank == 5 else Summary(10, 10, ending="completed"), [])
    writer.end_run(folder, int(5 in ranks))


def test_machines_merge_and_similar_ranks_share_a_line(tmp_path, monkeypatch):
    machine(tmp_path / "a", range(32), monkeypatch)
    machine(tmp_path / "b", range(32, 60), monkeypatch)
    text = command_line(tmp_path, "report", "b", "a", "b", "--json", "report.json").stdout
    report = json.loads((tmp_path / "report.json").read_text())
    assert [finding["ranks"] for finding in report["findings"]] == [[30, 31, 32, 33, 34]]
    assert [process["rank"] for process in report["processes"]] == list(range(60)) and report["exit_status"] == 1
    assert "seen on ranks 30-34" in text and "ranks 0-4, 6-59 of 64: 10 backward passes" in text
    assert "rank 5 of 64: 9 backward passes and 9 optimizer steps; crashed" in text
    assert "ranks 60-63: not in this record" in text and len(text.splitlines()) < 20


def test_runs_of_different_jobs_are_refused(tmp_path, monkeypatch):
    for name in "ab":
        machine(tmp_path / name, [0], monkeypatch)
    result = command_line(tmp_path, "report", "a", "b")
    assert result.returncode == 2 and "both hold rank 0" in result.stderr


def test_many_scattered_ranks_are_counted():
    assert format_ranks(range(0, 1024, 2)) == "ranks 0, 2, 4, 6, 8, 10 and 506 more"
