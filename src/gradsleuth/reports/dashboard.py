"""The tags and texts under which findings go to a logger. The callbacks and `--tensorboard` share them."""

from collections import Counter
from collections.abc import Collection

from gradsleuth.facts.findings import Finding, Severity
from gradsleuth.reports import text

PREFIX = "gradsleuth/"


class FindingLog:
    """Remembers the findings that have been logged."""

    def __init__(self) -> None:
        self._logged: dict[str, Finding] = {}

    def texts(self, findings: Collection[Finding], directory: str | None) -> dict[str, str]:
        """Return, by tag, the text of the findings that are new, have another severity or are withdrawn."""
        logged, self._logged = self._logged, {finding.key: finding for finding in findings}
        changes: dict[str, list[text.Line]] = {}
        for finding in findings:
            if finding.key not in logged or logged[finding.key].severity is not finding.severity:
                changes.setdefault(finding.rule, []).extend([*text.diagnostic(finding, directory), []])
        for gone in (finding for key, finding in logged.items() if key not in self._logged):
            cause = next((each.rule for each in findings if gone.message in each.explains), None)
            words = "withdrawn" if cause is None else f"now listed under {cause}"
            changes.setdefault(gone.rule, []).extend([[(f"{words}: {gone.message}", "")], []])
        return {PREFIX + rule: verbatim(lines) for rule, lines in changes.items()}


def counts(findings: Collection[Finding]) -> dict[str, float]:
    """Return the number of findings of each severity, by tag."""
    numbers = Counter(finding.severity for finding in findings)
    return {f"{PREFIX}{severity}s": float(numbers[severity]) for severity in Severity}


def verbatim(lines: list[text.Line]) -> str:
    """Return the lines indented, which Markdown shows as they are."""
    return text.plain([[("    ", ""), *line] if line else [] for line in lines])
