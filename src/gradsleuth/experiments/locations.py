"""Move a finding from a framework's line, where there is nothing to fix, to the line that built what is at fault."""

from __future__ import annotations

import dataclasses
import inspect

from gradsleuth.analysis.code import frameworks
from gradsleuth.capture.core import frames
from gradsleuth.facts.findings import Finding
from gradsleuth.facts.subjects import Site
from gradsleuth.interventions.origins import Origins
from gradsleuth.interventions.subject import Subject
from gradsleuth.rules import reporting

# If a library's model and loss fail these experiments, the cause is in the batch that they are given.
_ABOUT_BATCHES = ("loss/counts-padding", "model/reads-padding", "model/reads-other-segments", "data/order-matters")


def relocated(finding: Finding, subject: Subject, origins: Origins) -> Finding:
    at, start = finding.location and Site(finding.location.file, finding.location.line), subject.loop.site
    if not frameworks.starts_framework(start, start) or not (at == start or at in origins.placed):
        return finding
    places = [(_collator(subject), "the batches are made here")] if finding.rule in _ABOUT_BATCHES else []
    layer = [(at, "the layer is built here")] if at != start else []
    trainer = [(frameworks.trainer(start), "the trainer is built here")]
    places += trainer + layer if finding.rule == "loss/depends-on-accumulation" else layer + trainer
    known = [each for each in places if each[0] is not None] + [(start, "the framework runs it from here")]
    moved = reporting.finding(finding.rule, finding.severity, "", at=known[0][0], fix="", related=known[1:])
    shown = {site for site, _ in known}
    others = (each for each in finding.related if Site(each.file, each.line) not in shown)
    return dataclasses.replace(finding, key=moved.key, location=moved.location, related=(*others, *moved.related))


def _collator(subject: Subject) -> Site | None:
    """Return the definition of the user's own collator, or else the line that chooses a library's."""
    collate = subject.loader.collate if subject.loader is not None else None
    collate = getattr(collate, "data_collator", collate)  # The Trainer wraps it to remove unused columns.
    own = collate and frames.definition(collate if inspect.isroutine(collate) else type(collate).__call__)
    built = frameworks.either(frameworks.called(r"\w*Collator\w*"), frameworks.given("data_collator|collate_fn"))
    return own or frameworks.nearest(built, subject.loop.site)
