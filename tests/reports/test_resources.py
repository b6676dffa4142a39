import pytest

from gradsleuth.facts import units
from gradsleuth.facts.findings import Place
from gradsleuth.facts.memory.profile import Allocation, MemoryState
from gradsleuth.record import writer
from gradsleuth.record.reader import Reader
from gradsleuth.reports import text

STATE = MemoryState(
    7, "backward", "cpu", 7_900_000_000, 8 * 10**9, None, (Allocation(10**9, 1, "logits", Place("a.py", 3)),), 7
)


def report_of(folder, status, oom_kills):
    writer.begin_run(folder, [], [], [])
    writer.Writer(folder).figures(STATE)
    writer.end_run(folder, status, 7_950_000_000, oom_kills)
    record = Reader(folder).read()
    assert record.processes[0].memory == STATE
    return text.plain(text.report(record))


@pytest.mark.parametrize(
    ("status", "oom_kills", "expected"),
    [
        (-9, 1, "very likely this one"),
        (137, 1, "very likely this one"),
        (-9, 0, "counted no out-of-memory kill"),
        (-9, None, "but also from schedulers and people"),
    ],
)
def test_a_kill_is_blamed_on_memory_only_as_far_as_the_kernel_says(tmp_path, status, oom_kills, expected):
    report = report_of(tmp_path, status, oom_kills)
    assert expected in report
    assert "last known memory, in the backward pass of step 7: 7.9 GB resident" in report
    assert "1 GB held by a.py:3: logits" in report


@pytest.mark.parametrize("status", [0, -15])
def test_other_endings_say_nothing_of_memory(tmp_path, status):
    assert "memory" not in report_of(tmp_path, status, 1)


@pytest.mark.parametrize(
    ("given", "count"),
    [("8GB", 8 * 10**9), ("1.5 gib", 3 * 2**29), ("512M", 512 * 10**6), ("-1GB", None), ("GB", None)],
)
def test_sizes_are_read_with_their_units(given, count):
    assert units.parse_size(given) == count


def test_sizes_are_written_in_three_figures():
    assert [units.size(each) for each in (12, 999_600, 1_234_000_000)] == ["12 B", "1 MB", "1.23 GB"]
