"""Fold findings that are symptoms under the findings that cause them, and sort the rest for reading."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping

from gradsleuth.facts.findings import Finding, Severity


def fold(findings: Iterable[Finding], explains: Mapping[str, Collection[str]]) -> list[Finding]:
    """Return the root causes, most severe first, each with the messages of its symptoms (other than notes).

    `explains` maps each rule to the rules whose findings can be its symptoms. It must have no cycles.
    """
    candidates = list(findings)
    causes: dict[str, Finding] = {}
    for symptom in candidates:
        for cause in candidates:
            if symptom.rule in explains.get(cause.rule, ()) and _accounts_for(cause, symptom):
                causes.setdefault(symptom.key, cause)
    symptoms: dict[str, list[str]] = {}
    for finding in candidates:
        root = finding
        while root.key in causes:
            root = causes[root.key]
        if root is not finding and finding.severity is not Severity.NOTE:
            symptoms.setdefault(root.key, []).append(finding.message)
    kept = (finding for finding in candidates if finding.key not in causes)
    return sorted(
        (dataclasses.replace(finding, explains=tuple(symptoms.get(finding.key, ()))) for finding in kept),
        key=lambda finding: (finding.severity.rank, finding.step),
    )


def _accounts_for(cause: Finding, symptom: Finding) -> bool:
    """Return whether `cause` covers at least half of the symptom's subjects. A note can explain only a note."""
    if cause.severity is Severity.NOTE and symptom.severity is not Severity.NOTE:
        return False
    if not cause.subjects or not symptom.subjects:
        return True
    return 2 * len(set(cause.subjects) & set(symptom.subjects)) >= len(symptom.subjects)
