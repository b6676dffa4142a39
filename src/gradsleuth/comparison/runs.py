"""Open two runs, raise an error if they cannot be compared, and pair their processes."""

from pathlib import Path
from typing import NamedTuple

from gradsleuth.comparison import causes, processes, setups
from gradsleuth.facts.comparison import Comparison, Comparisons, ComparisonVerdict, Difference
from gradsleuth.facts.run_trace import RunTrace
from gradsleuth.record import RecordError, folders
from gradsleuth.record.reader import Reader
from gradsleuth.record.state import Record
from gradsleuth.record.trace_reader import read_traces


class OpenedRun(NamedTuple):
    folder: Path
    record: Record
    traces: dict[tuple[int, int], RunTrace]
    """The key is a process's rank, and then its number among that rank's processes in the order of their start."""
    damage: list[str]


def compare(first_path: Path, second_path: Path) -> Comparisons:
    first, second = open_run(first_path), open_run(second_path)
    if first.folder.samefile(second.folder):
        raise RecordError(f"both arguments are the run {first.folder}; name the folders of two different runs")
    pairs = [(trace, second.traces[key]) for key, trace in first.traces.items() if key in second.traces]
    if pairs and all(setups.are_unrelated(*pair) for pair in pairs):
        raise RecordError(f"{first.folder} and {second.folder} are not runs of one script: models and code differ")
    result = measure(first, second)
    lead = result.processes[0]
    causes.explain(lead, *next(pair for pair in pairs if (pair[0].rank, pair[0].steps) == (lead.rank, lead.steps[0])))
    return result


def measure(first: OpenedRun, second: OpenedRun) -> Comparisons:
    """Compare what two runs have computed, without regard to their source code."""
    pairs = [(trace, second.traces[key]) for key, trace in first.traces.items() if key in second.traces]
    if not pairs:
        raise RecordError(f"{first.folder} and {second.folder} have no rank in common")
    results = [processes.compare(*pair) for pair in pairs]
    if not any(each.losses or each.weight_steps or each.operators for each in results):
        raise RecordError(f"{first.folder} and {second.folder} have no step in common")
    for result in results:
        result.settings += setups.arguments(first.record.command, second.record.command)
        _note_ranks(result, first, second)
    not_checked = [f"a damaged line: {place}" for place in first.damage + second.damage]
    for name, run in (("A", first), ("B", second)):
        if len(run.traces) > len(pairs):
            not_checked.append(f"{len(run.traces) - len(pairs)} of the {len(run.traces)} processes of run {name}")
        errors = (
            error
            for error in run.record.internal_errors
            if error.part in ("trail", "tape", "capture", "short run", "start-up")
        )
        not_checked += [f"run {name} after an internal error: {error.message}" for error in errors]
    directories = first.record.directory, second.record.directory
    return Comparisons((str(first.folder), str(second.folder)), directories, sorted(results, key=_order), not_checked)


def open_run(path: Path) -> OpenedRun:
    folder = folders.find(path)
    reader = Reader(folder)
    record = reader.read()
    found, damage = read_traces(folder)
    if not found and damage + reader.damage:
        raise RecordError(f"{(damage + reader.damage)[0]} is not an entry of a gradsleuth record")
    if not found and record.trainers:
        raise RecordError(f"{folder} has no run trace to compare; record it again with this version of gradsleuth")
    if not found:
        raise RecordError(f"no training was seen in {folder}, so there is nothing to compare")
    traces: dict[tuple[int, int], RunTrace] = {}
    for trace in found:
        rank = trace.rank or 0
        traces[rank, sum(key[0] == rank for key in traces)] = trace
    return OpenedRun(folder, record, traces, damage)


def _note_ranks(result: Comparison, first: OpenedRun, second: OpenedRun) -> None:
    """Report a different number of ranks as a setting, since it changes each rank's data and the averaged gradients."""
    ranks_a, ranks_b = (len({rank for rank, _ in run.traces}) for run in (first, second))
    if ranks_a != ranks_b:
        difference = Difference("the number of ranks", ranks_a, ranks_b)
        result.settings.insert(0, difference)
        if result.parting is not None and result.verdict is not ComparisonVerdict.ARITHMETIC:
            result.verdict, result.parting = ComparisonVerdict.SETTINGS, setups.setting_divergence([difference])
            result.differences = [*filter(None, [result.parting])]


def _order(result: Comparison) -> tuple[object, ...]:
    if result.parting is None:
        return 1, result.verdict is ComparisonVerdict.IDENTICAL
    return 0, *processes.when(result.parting)
