"""Render a comparison of two runs as text and as JSON. docs/compare.md describes the fields."""

import json
from collections.abc import Iterator, Sequence

from gradsleuth.facts.comparison import Comparison, Comparisons, ComparisonVerdict, Divergence, Stage, format_gap
from gradsleuth.facts.units import counted
from gradsleuth.record.entries import encode
from gradsleuth.reports.resources import short
from gradsleuth.reports.text import Line, indented, pointer, remark, table

FORMAT = 1
MAX_PARAMETERS = 10  # The drift table shows this many parameters. The JSON has all of them.
MAX_LINES = 4  # This many changed source lines are shown for each run.
MAX_PROCESSES = 8  # This many processes are listed besides the one that is described in full.
VISIBLE_GAP = 1e-3  # A gap between the losses of this size is visible in a training log.

_CAUSES = {
    ComparisonVerdict.SETTINGS: "different settings",
    ComparisonVerdict.SEEDS: "different random numbers",
    ComparisonVerdict.WEIGHTS: "different starting weights",
    ComparisonVerdict.DATA: "different data",
    ComparisonVerdict.CODE: "different code",
    ComparisonVerdict.ARITHMETIC: "different arithmetic",
    ComparisonVerdict.UNEXPLAINED: "cause not found",
}
_STAGES = {
    Stage.START: "before step {:,}",
    Stage.FORWARD: "in the forward pass of step {:,}",
    Stage.LOSS: "at step {:,}",
    Stage.BACKWARD: "in the backward pass of step {:,}",
    Stage.OPTIMIZER: "in the update after step {:,}",
    Stage.UPDATE: "in the update after step {:,}",
}


def text(result: Comparisons) -> list[Line]:
    lead, *others = result.processes
    lines: list[Line] = []
    for name, run, steps in zip("AB", result.runs, lead.steps, strict=True):
        lines.append([(f"{name}: ", "strong"), (f"{run}, {counted(steps, 'step')}", "")])
    lines += [[], [(verdict(lead, with_rank=bool(others)), "error" if lead.parting else "good")]]
    if lead.parting is not None:
        lines += _divergence(lead.parting, result.directories)
    settings, environment = (
        table(("", "A", "B"), [(each.name, str(each.first), str(each.second)) for each in differences])
        for differences in (lead.settings, lead.environment)
    )
    sections = {
        "other processes": [verdict(each, with_rank=True) for each in others[:MAX_PROCESSES]],
        "settings that differ": settings,
        "environment that differs": environment,
        "source lines that only one run executes": list(_changed_lines(lead, result.directories)),
        f"weight drift after {counted(max(lead.weight_steps, default=0), 'step')}, relative to the norm": _drift(lead),
        "compared": list(compared(lead)),
        "not checked": lead.not_checked + result.not_checked,
    }
    for heading, rows in sections.items():
        if rows:
            lines += [[], [(heading, "strong")], *indented(*rows)]
    return lines


def as_json(result: Comparisons) -> str:
    processes = [encode(each) for each in result.processes]
    for entry, process in zip(processes, result.processes, strict=True):
        if process.parting is not None:
            entry["parting"]["stage"] = process.parting.stage.name.lower()
    document = {
        "format": FORMAT,
        "runs": result.runs,
        "verdict": processes[0]["verdict"],
        "parting": processes[0]["parting"],
        "processes": processes,
        "not_checked": result.not_checked,
    }
    # JSON has no NaN or infinity, so these become strings at any depth.
    finite = json.loads(json.dumps(document), parse_constant=lambda name: str(float(name)))
    return json.dumps(finite, indent=2) + "\n"


def verdict(process: Comparison, *, with_rank: bool = False) -> str:
    rank = f"rank {process.rank}: " if with_rank and process.rank is not None else ""
    if process.parting is not None:
        when = _STAGES[process.parting.stage].format(process.parting.step)
        return f"{rank}{_CAUSES[process.verdict]}: the runs diverge {when}"
    through = f"through step {min(process.steps):,}"
    if process.verdict is ComparisonVerdict.IDENTICAL:
        return f"{rank}identical: the runs have the same losses and weights {through}"
    grown = process.largest_loss_gap is not None and process.largest_loss_gap[1] > VISIBLE_GAP
    return f"{rank}rounding: the runs differ only by rounding {through}" + (", and training has amplified it" * grown)


def _divergence(divergence: Divergence, directories: Sequence[str | None]) -> Iterator[Line]:
    within = f", in {divergence.module}" if divergence.module else ""
    yield [(f"  {divergence.message}{within}", "strong")]
    runs = zip("AB", divergence.places, directories, strict=True)
    places = [(name, place, short(place, directory)) for name, place, directory in runs if place is not None]
    same = len(places) == 2 and (places[0][2], places[0][1].source) == (places[1][2], places[1][1].source)
    width = max((len(str(place.line)) for _, place, _ in places), default=1) + 2
    for name, place, where in places[:1] if same else places:
        yield from pointer(place, where if same else f"{where}  in {name}", width)
    yield from (remark(detail, width) for detail in divergence.details)
    yield remark(divergence.advice, width, "next: ")


def _changed_lines(process: Comparison, directories: Sequence[str | None]) -> Iterator[str]:
    for name, places, directory in zip("AB", process.changed_lines, directories, strict=True):
        yield from (f"{name}  {short(place, directory)}  {place.source.strip()}" for place in places[:MAX_LINES])
        if len(places) > MAX_LINES:
            yield f"{name}  and {len(places) - MAX_LINES} more"


def _drift(process: Comparison) -> list[str]:
    if not any(each.gap for each in process.drift):
        return []
    shown, rest = process.drift[:MAX_PARAMETERS], process.drift[MAX_PARAMETERS:]
    rows = [(e.parameter, format_gap(e.gap), *("?" if m is None else format_gap(m) for m in e.moved)) for e in shown]
    more = [f"and {len(rest)} more, at most {format_gap(rest[0].gap)} apart"] if rest else []
    return table(("", "A vs B", "moved in A", "moved in B"), rows) + more


def compared(process: Comparison) -> Iterator[str]:
    first, largest = process.first_loss_gap, process.largest_loss_gap
    if first is not None and largest is not None:
        yield (
            f"the loss on {counted(process.losses, 'step')}: the first difference is {format_gap(first[1])} at step "
            f"{first[0]:,}, and the largest is {format_gap(largest[1])} at step {largest[0]:,}"
        )
    elif process.losses:
        yield f"the loss on {counted(process.losses, 'step')}: the same to the last bit of a float32"
    if process.drift:
        same = "" if any(each.gap for each in process.drift) else ": the same checksums"
        times, last = counted(len(process.weight_steps), "time"), process.weight_steps[-1]
        yield f"{counted(len(process.drift), 'parameter tensor')}, {times} up to step {last:,}{same}"
    if steps := process.taped_steps:
        starts, ends = ([step for step in steps if step + side not in steps] for side in (-1, 1))
        ranges = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
        yield f"{counted(process.operators, 'operator call')} in steps {ranges}"
