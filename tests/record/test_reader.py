import json
import shutil
from pathlib import Path

import pytest
from programs import python

from gradsleuth.facts.findings import Finding, Severity, Summary
from gradsleuth.record import RecordError, folders, history, writer
from gradsleuth.record.reader import Reader
from gradsleuth.reports import json_report, text

SAMPLES = Path(__file__).parent / "samples"


def known_part(report, expected):
    """Return the report without the fields that have been added since the sample was made."""
    if isinstance(expected, dict):
        return {key: known_part(report[key], value) for key, value in expected.items()}
    if isinstance(expected, list):
        return [known_part(*pair) for pair in zip(report, expected, strict=True)]
    return report


def with_changed_entry(folder, kind, change):
    """Append a changed copy of the last entry of a kind, and return a reader of the record."""
    (path,) = folder.glob("process-*")
    *_, entry = (each for each in map(json.loads, path.read_text().splitlines()) if each["kind"] == kind)
    writer.append(path, entry | change)
    return Reader(folder)


@pytest.fixture
def sample(tmp_path):
    return Path(shutil.copytree(SAMPLES / "format-1", tmp_path / "run"))


@pytest.mark.parametrize("name", [path.name for path in SAMPLES.iterdir()])
def test_every_released_format_opens_whole(name):
    reader = Reader(SAMPLES / name)
    history.compare(record := reader.read(), SAMPLES / name)
    report = json.loads(json_report.render(record))
    assert not reader.damage
    expected = json.loads((SAMPLES / name / "expected.json").read_text())
    assert known_part(report, expected) == expected


def test_a_record_cut_at_any_byte_opens(sample):
    (path,) = sample.glob("process-*")
    whole = path.read_bytes()
    for length in range(0, len(whole), 37):
        path.write_bytes(whole[:length])
        reader = Reader(sample)
        assert "gradsleuth:" in text.plain(text.report(reader.read()))
        path.write_bytes(whole)
        assert reader.read().findings == Reader(sample).read().findings != []
        assert not reader.damage


def test_a_damaged_line_is_named_and_the_rest_is_read(sample):
    (path,) = sample.glob("process-*")
    path.write_bytes(b"\xff not json\n" + path.read_bytes())
    reader = Reader(sample)
    assert reader.read().findings
    assert reader.damage == [f"{path}:1"]


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("status", {"summary": {"steps": "3"}}),
        ("status", {"summary": {"steps": True}}),
        ("status", {"summary": {"steps": 10**30}}),
        ("status", {"summary": {"last_loss": "high"}}),
        ("finding", {"severity": "fatal"}),
        ("finding", {"related": [{"file": "a.py", "line": None}]}),
        ("finding", {"evidence": {"norm": [1]}}),
        ("finding", {"evidence": {"norm": 10**400}}),
    ],
)
def test_a_field_of_the_wrong_type_or_size_is_damage(sample, kind, change):
    reader = with_changed_entry(sample, kind, change)
    assert reader.read() == Reader(SAMPLES / "format-1").read()
    assert len(reader.damage) == 1


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("status", {"summary": {"first_loss": 1e300, "last_loss": "-inf", "added_later": 10**400}}),
        ("finding", {"evidence": {"norm": 1e300}, "message": "caf\udce9", "added_later": [None]}),
    ],
)
def test_huge_measurements_and_unknown_fields_are_not_damage(sample, kind, change):
    reader = with_changed_entry(sample, kind, change)
    assert reader.read() != Reader(SAMPLES / "format-1").read()
    assert not reader.damage


def test_a_record_that_went_through_windows_opens(sample):
    for path in sample.glob("*.jsonl"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert Reader(sample).read() == Reader(SAMPLES / "format-1").read()


def test_a_newer_format_is_refused_by_name(sample):
    (sample / "run.jsonl").write_text('{"kind": "run", "format": 99}\n')
    with pytest.raises(RecordError, match="format 99; upgrade"):
        Reader(sample).read()


def test_withdrawals_and_numbers_that_json_lacks(tmp_path):
    writer.begin_run(tmp_path, [], [], [])
    first, second = (Finding("a/b", Severity.ERROR, "", "", 1, key) for key in "12")
    process = writer.Writer(tmp_path)
    process.findings([first, second])
    process.findings([second])
    process.status(Summary(steps=1, first_loss=1.0, last_loss=float("nan")), [])
    record = Reader(tmp_path).read()
    assert record.findings == [second]
    assert json.loads(json_report.render(record))["processes"][0]["last_loss"] == "nan"
    assert "from 1 to nan" in text.plain(text.report(record))


def test_a_record_that_cannot_be_written_says_so_once(tmp_path, capsys):
    (tmp_path / "file").touch()
    process = writer.Writer(tmp_path / "file")
    process.status(Summary(steps=1), [])
    process.status(Summary(steps=2), [])
    assert capsys.readouterr().err.count("the record stops here") == 1
    assert process.process.summary.steps == 2


@pytest.mark.parametrize("deleted", ["run", "."])
def test_a_process_writes_its_state_again_after_its_folder_is_deleted(tmp_path, deleted):
    folder = tmp_path / "runs" / "run"
    process = writer.Writer(folder)
    first, second = (Finding("a/b", Severity.ERROR, "", "", 1, key) for key in "12")
    process.rank(1, 2)
    process.findings([first])
    process.status(Summary(steps=7), [])
    shutil.rmtree(tmp_path / "runs" / deleted)
    process.findings([first, second])
    writer.begin_run(folder, [], [], [])
    (read,) = Reader(folder).read().processes
    assert ([*read.findings.values()], read.summary.steps, read.rank, read.world) == ([first, second], 7, 1, 2)


def test_what_the_watched_process_uses_needs_only_the_standard_library(tmp_path):
    modules = ["record.folders", "record.writer", "record.trace_writer", "reports.text", "reports.notebook", "_project"]
    code = f"""import sys
before = set(sys.modules)
import {", ".join(f"gradsleuth.{name}" for name in modules)}
print({{name.partition(".")[0] for name in set(sys.modules) - before}} - sys.stdlib_module_names)"""
    assert python(tmp_path, "-c", code).stdout == "{'gradsleuth'}\n"


def test_runs_are_never_overwritten_and_the_latest_is_found(tmp_path):
    runs = [folders.create(tmp_path) for _ in range(12)]
    for run in runs:
        writer.begin_run(run, [], [], [])
    assert len(set(runs)) == 12
    assert folders.find(tmp_path) == runs[-1]
    assert folders.find(runs[0] / "run.jsonl") == runs[0]
