"""The report in words, as lines of styled spans. It needs only the standard library."""

from __future__ import annotations

import re
import signal
from collections import Counter
from collections.abc import Collection, Iterator

from gradsleuth.facts.findings import Finding, Place, Severity, Summary
from gradsleuth.facts.ranks import phrase
from gradsleuth.record.state import SIGKILL, Record
from gradsleuth.reports import resources

Span = tuple[str, str]
"""Text, and its role: a severity, "strong", "margin", "good", or none."""
Line = list[Span]

MAX_PROCESSES = 4  # Whose summaries are spelled out.
MAX_RULES = 4  # Named for one reason.

# Control characters but the tab, line separators, and the marks that reorder text.
_CONTROLS = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_FIGURE = re.compile(r"(?<![\w.])-?\d+(?:[,.]\d+)*(?:e[+-]?\d+)?(?: [kMG]?B\b)?")


def harmless(words: str) -> str:
    """Names, paths and source lines stay text: nothing in them moves the cursor or starts a line."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], words)


def plain(lines: list[Line]) -> str:
    return "".join("".join(harmless(text) for text, _ in line) + "\n" for line in lines)


def in_words(finding: Finding) -> list[str]:
    """For a format that shows the places itself."""
    symptoms = (f"also explains: {symptom}" for symptom in finding.explains)
    return [harmless(words) for words in (finding.message, *finding.details, *symptoms, f"fix: {finding.fix}")]


def diagnostic(finding: Finding, directory: str | None, *, brief: bool = False) -> list[Line]:
    places = [place for place in (finding.location, *finding.related) if place is not None]
    width = max((len(str(place.line)) for place in places), default=1)
    lines = [[(f"{finding.severity}[{finding.rule}]", finding.severity.value), (f": {finding.message}", "strong")]]

    def point(place: Place) -> None:
        label = f"  {place.label}" if place.label else ""
        lines.append(
            [(" " * width + "--> ", "margin"), (f"{resources.short(place.file, directory)}:{place.line}{label}", "")]
        )
        if place.source and not brief:
            lines.append([(f"{place.line:>{width}} | ", "margin"), (place.source, "")])

    def remark(text: str, lead: str = "") -> None:
        lines.append([(" " * width + " = ", "margin"), (lead, "strong"), (text, "")])

    if finding.location is not None:
        point(finding.location)
    if brief:
        return lines
    for detail in finding.details:
        remark(detail)
    if finding.ranks:
        remark(f"seen on {phrase(finding.ranks)}")
    for place in finding.related:
        point(place)
    for symptom in finding.explains:
        remark(symptom, "also explains: ")
    remark(finding.fix, "fix: ")
    return lines


def report(record: Record, shown: Collection[Finding] = ()) -> list[Line]:
    return diagnostics(record, shown) + closing(record)


def diagnostics(record: Record, shown: Collection[Finding]) -> list[Line]:
    """Findings in `shown` are on the screen already. Unless more than figures has changed, they get only a heading."""
    known = set(map(_gist, shown))
    lines: list[Line] = []
    for finding in record.findings:
        lines += [*diagnostic(finding, record.directory, brief=_gist(finding) in known), []]
    return lines


def _gist(finding: Finding) -> tuple[str, ...]:
    """All that is printed under the heading. Figures are left out, but for those in the fix and the lines' numbers."""
    places = (f"{place.file}:{place.line}" for place in finding.related)
    words = (*finding.details, *finding.explains, *(place.label for place in finding.related))
    return (finding.key, finding.severity, finding.fix, *places, *(_FIGURE.sub("#", each) for each in words))


def closing(record: Record) -> list[Line]:
    """The verdict, and then the summary."""
    return [[("gradsleuth: ", "strong"), _verdict(record)], *([(f"  {text}", "")] for text in _summary(record))]


def _verdict(record: Record) -> Span:
    counts = Counter(finding.severity for finding in record.findings)
    counted = ", ".join(count(counts[severity], severity.value) for severity in Severity if counts[severity])
    if counts[Severity.ERROR] or counts[Severity.WARNING]:
        return counted, "error" if counts[Severity.ERROR] else "warning"
    if record.killed and (record.status == -SIGKILL or not record.trainers):
        fate = "was killed" if record.status == -SIGKILL else "ended without warning"
        return f"the program {fate}{'' if record.trainers else ' before its first step ended'}", "warning"
    if not record.trainers:
        return "no training was seen, so nothing was checked", "warning"
    if record.status or any(process.summary.ending == "crashed" for process in record.trainers):
        return "the program failed, and no rule found the cause" + (f" ({counted})" if counted else ""), "warning"
    return "no problems found" + (f" ({counted})" if counted else ""), "good"


def _summary(record: Record) -> Iterator[str]:
    trainers = record.trainers
    if not record.processes:
        yield "no Python process imported torch; one that runs with -I, -E or -S cannot be reached"
    elif not trainers and not record.killed:
        yield "torch was imported, but no backward pass and no optimizer step ran"
    ranked = record.world > 1 and all(process.rank is not None for process in trainers)
    yield from _ranks(record) if ranked and trainers else ()
    for number, process in enumerate(trainers[: 1 if ranked else MAX_PROCESSES], 1):
        prefix = f"process {number} of {len(trainers)}: " if len(trainers) > 1 else ""
        prefix = f"rank {process.rank}: " if ranked else prefix
        yield from (prefix + text for text in _watched(process.summary))
        if process.summary.steps:
            yield prefix + resources.time(process.timing)
    yield from ending(record)
    yield from resources.kill(record)
    reasons: dict[str, list[str]] = {}
    for entry in record.not_checked if trainers else ():
        reasons.setdefault(entry.reason, []).append(entry.rule)
    if trainers:
        total = len(record.rules) + len(record.skipped_rules)
        yield f"checked {total - len(record.not_checked)} of {total} rules"
    for reason, rules in reasons.items():
        more = f" and {len(rules) - MAX_RULES} more" if len(rules) > MAX_RULES else ""
        yield f"not checked: {', '.join(rules[:MAX_RULES])}{more} ({reason})"
    if ignored := max((process.summary.ignored for process in record.processes), default=0):
        yield f"{count(ignored, 'finding')} set aside by `# gradsleuth: ignore`"
    for error in record.internal_errors:
        yield f"internal error, which switched off {error.part}: {error.message}"


def _ranks(record: Record) -> Iterator[str]:
    """Ranks that did alike share a line."""
    alike: dict[tuple[int, int, str], list[int]] = {}
    world = record.world
    for process in (each for each in record.processes if each.trained or each.world > 1):
        summary = process.summary
        alike.setdefault((summary.steps, summary.updates, summary.ending), []).append(process.rank or 0)
    groups = sorted(alike.items(), key=lambda group: -len(group[1]))
    for (steps, updates, state), ranks in groups[:MAX_PROCESSES]:
        done = f"{count(steps, 'backward pass', 'es')} and {count(updates, 'optimizer step')}"
        yield f"{phrase(ranks)} of {world:,}: {done}; {'no end was recorded' if state == 'running' else state}"
    rest = [(steps, rank) for (steps, _, _), ranks in groups[MAX_PROCESSES:] for rank in ranks]
    if rest:
        yield f"{phrase(rank for _, rank in rest)}: from {min(rest)[0]:,} to {max(rest)[0]:,} backward passes"
    if absent := set(range(world)) - {rank for ranks in alike.values() for rank in ranks}:
        yield f"{phrase(absent)}: not in this record; `gradsleuth report RUN RUN` adds other machines' runs"


def _watched(summary: Summary) -> Iterator[str]:
    yield (
        f"watched {count(summary.steps, 'backward pass', 'es')} and {count(summary.updates, 'optimizer step')}; "
        f"measured {count(summary.measured_steps, 'pass', 'es')}, {summary.deep_steps} of them operator by operator"
    )
    if summary.parameters:
        yield (
            f"{summary.with_gradient} of {count(summary.parameters, 'parameter')} received gradients, "
            f"and {summary.moved} of those moved"
        )
    if summary.sampled:
        yield f"sampled, since {summary.sampled}"
    if summary.kinds_of_call:
        yield f"audited {summary.audited_kinds:,} of {count(summary.kinds_of_call, 'kind')} of operator call"
    if summary.first_loss is not None and summary.last_loss is not None:
        where = f" backpropagated on line {summary.loss_line}" if summary.loss_line else ""
        yield f"the mean loss{where} went from {summary.first_loss:.4g} to {summary.last_loss:.4g}"


def ending(record: Record) -> Iterator[str]:
    endings = {process.summary.ending for process in record.trainers}
    if cause := next((p.summary.stopped_by for p in record.trainers if p.summary.stopped_by), None):
        yield f"the training was stopped early, because of {cause}"
    elif record.status is not None and record.status < 0:
        known = -record.status in signal.valid_signals() and -record.status < 32
        yield f"the program was ended by {signal.Signals(-record.status).name if known else 'a signal'}"
    elif record.status:
        yield f"the program exited with status {record.status}"
    elif "stopped" in endings:
        yield "the training was stopped early"
    if "running" in endings:
        state = "is still going, or was killed" if record.status is None else "ended without warning"
        yield f"the run {state}: these figures are from its latest entry"


def count(number: int, noun: str, plural: str = "s") -> str:
    return f"{number:,} {noun}{'' if number == 1 else plural}"
