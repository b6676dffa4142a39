"""Put into words which rules had the evidence to judge a run. The watched process imports this."""

from collections import Counter
from collections.abc import Iterator

from gradsleuth.facts.findings import RuleCoverage, Status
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


def by_status(record: Record) -> dict[Status, list[RuleCoverage]]:
    """Return the rules of each status that occurs, sorted by name. What needs attention comes first."""
    entries = sorted(record.coverage, key=lambda each: each.rule)
    return {status: found for status in Status if (found := [each for each in entries if each.status is status])}


def by_reason(record: Record) -> dict[str, list[str]]:
    """Return the rules that were not checked, by the reason. The commonest is first, and the user's choice is last."""
    groups: dict[str, list[str]] = {}
    for entry in record.not_checked:
        groups.setdefault(entry.reason, []).append(entry.rule)
    return dict(sorted(groups.items(), key=lambda group: (group[0] == NOT_SELECTED, -len(group[1]))))


def counts(record: Record) -> str:
    """Return how many rules have each status, such as "109 rules: 70 passed, 39 not applicable, 0 not checked"."""
    numbers = Counter(each.status for each in record.coverage)
    parts = [
        f"{numbers[status]} {LABELS[status]}" for status in (Status.PASSED, Status.NOT_APPLICABLE, Status.NOT_CHECKED)
    ]
    found = [f"{numbers[Status.FOUND]} with findings"] if numbers[Status.FOUND] else []
    return f"{counted(numbers.total(), 'rule')}: {', '.join(found + parts)}"


def main_reason(record: Record) -> str:
    """Return how many rules were not checked, and the commonest reason without its remedy. There must be one."""
    groups = by_reason(record)
    rules = [rule for each in groups.values() for rule in each]
    subject = f"{rules[0]} was" if len(rules) == 1 else f"{len(rules)} rules were"
    reason, sharing = next(iter(groups.items()))
    share = "" if len(groups) == 1 else f"{sharing[0]}: " if len(sharing) == 1 else f"{len(sharing)} of them: "
    return f"{subject} not checked ({share}{reason.partition('; ')[0]})"


def reasons(record: Record) -> Iterator[str]:
    """Yield the summary's lines on the rules that were not checked."""
    groups = [*by_reason(record).items()]
    shown = groups if len(groups) <= MAX_REASONS else groups[: MAX_REASONS - 1]
    for reason, rules in shown:
        more = f" and {len(rules) - MAX_RULES} more" if rules[MAX_RULES:] else ""
        yield f"not checked: {', '.join(rules[:MAX_RULES])}{more} ({reason})"
    if rest := groups[len(shown) :]:
        yield f"not checked: {sum(len(rules) for _, rules in rest)} more rules, for {len(rest)} other reasons"
