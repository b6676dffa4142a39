"""Put into words which rules and experiments had the evidence to judge a run. The watched process imports this."""

from collections import Counter
from collections.abc import Iterable, Iterator

from gradsleuth.facts.findings import ResumeTable, RuleCoverage, Status, Verdict
from gradsleuth.facts.units import counted
from gradsleuth.record.state import NOT_SELECTED, Record

MAX_REASONS = 5  # The summary gives at most this many reasons for which rules were not checked.
MAX_RULES = 3  # For each reason, it names at most this many rules.

LABELS = {
    Status.FOUND: "found",
    Status.NOT_CHECKED: "not checked",
    Status.PASSED: "passed",
    Status.NOT_APPLICABLE: "not applicable",
}
EXPERIMENT_LABELS = LABELS | {Status.NOT_CHECKED: "not done", Status.PASSED: "held"}


def by_status(coverage: Iterable[RuleCoverage]) -> dict[Status, list[RuleCoverage]]:
    """Return the rules of each status that occurs, sorted by name. What needs attention comes first."""
    entries = sorted(coverage, key=lambda each: each.rule)
    return {status: found for status in Status if (found := [each for each in entries if each.status is status])}


def by_reason(coverage: Iterable[RuleCoverage]) -> dict[str, list[str]]:
    """Return the rules that were not checked, by the reason. The commonest is first, and the user's choice is last."""
    groups: dict[str, list[str]] = {}
    for entry in (each for each in coverage if each.status is Status.NOT_CHECKED):
        groups.setdefault(entry.detail, []).append(entry.rule)
    return dict(sorted(groups.items(), key=lambda group: (group[0] == NOT_SELECTED, -len(group[1]))))


def counts(record: Record) -> str:
    """Return how many rules have each status, such as "109 rules: 70 passed, 39 not applicable, 0 not checked"."""
    return _counts(record.rule_coverage, "rule", LABELS)


def experiment_counts(record: Record) -> str:
    return _counts(record.experiment_coverage, "experiment", EXPERIMENT_LABELS)


def resume_title(table: ResumeTable) -> str:
    return f"Stopped at a save after {counted(table.updates, 'optimizer step')}, and started again"


def _counts(coverage: list[RuleCoverage], noun: str, labels: dict[Status, str]) -> str:
    numbers = Counter(each.status for each in coverage)
    parts = [
        f"{numbers[status]} {labels[status]}" for status in (Status.PASSED, Status.NOT_APPLICABLE, Status.NOT_CHECKED)
    ]
    found = [f"{numbers[Status.FOUND]} with findings"] if numbers[Status.FOUND] else []
    return f"{counted(numbers.total(), noun)}: {', '.join(found + parts)}"


def main_reason(record: Record) -> str:
    """Return how many experiments or else rules were left out, and the commonest reason without its remedy."""
    undone = by_reason(record.experiment_coverage)
    groups, noun, verb = (undone, "experiments", "done") if undone else (by_reason(record.coverage), "rules", "checked")
    rules = [rule for each in groups.values() for rule in each]
    subject = f"{rules[0]} was" if len(rules) == 1 else f"{len(rules)} {noun} were"
    reason, sharing = next(iter(groups.items()))
    share = "" if len(groups) == 1 else f"{sharing[0]}: " if len(sharing) == 1 else f"{len(sharing)} of them: "
    return f"{subject} not {verb} ({share}{reason.partition('; ')[0]})"


def reasons(record: Record) -> Iterator[str]:
    """Yield the summary's lines on the rules that were not checked."""
    groups = [*by_reason(record.rule_coverage).items()]
    shown = groups if len(groups) <= MAX_REASONS else groups[: MAX_REASONS - 1]
    for reason, rules in shown:
        more = f" and {len(rules) - MAX_RULES} more" if rules[MAX_RULES:] else ""
        yield f"not checked: {', '.join(rules[:MAX_RULES])}{more} ({reason})"
    if rest := groups[len(shown) :]:
        yield f"not checked: {sum(len(rules) for _, rules in rest)} more rules, for {len(rest)} other reasons"


def changes(record: Record) -> Iterator[str]:
    """Yield how the copy that `gradsleuth check` watched differed from the real program."""
    if not record.is_check:
        return
    made = record.changes
    cuts = {
        f"its epochs were ended early after step {made.epochs_cut_after or 0:,}": made.epochs_cut_after is not None,
        "a long evaluation was ended early": made.evaluation_cut,
        "it was stopped before its end": made.stopped,
    }
    if said := [words for words, happened in cuts.items() if happened]:
        yield f"the copy was cut short: {'; '.join(said)}"
    if made.eager:
        yield "the rules saw compiled code in eager mode"


def other_command(record: Record) -> Iterator[str]:
    """Yield a line that points from `check` to `run`, or from `run` to `check` if that would see more."""
    if record.is_check:
        yield "step times, and faults that appear only late in training, are left to `gradsleuth run`"
    if record.is_check or not record.command or not record.saw_training:
        return
    reasons = " ".join(each.reason for each in record.not_checked)
    if "torch.compile hid" in reasons:
        yield "`gradsleuth check` sees inside the compiled code, and also tests the training step by experiment"
    elif "replayed" in reasons:
        yield "`gradsleuth check` runs the training step itself again, and so tests what could not be replayed"
    elif record.verdict is not Verdict.PROBLEMS:
        yield "`gradsleuth check` also tests the training step by experiment, for faults that watching cannot show"
