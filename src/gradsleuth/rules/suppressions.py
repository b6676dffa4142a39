"""Suppress the findings that point at a statement with a `# gradsleuth: ignore[rule]` comment."""

import contextlib
import dataclasses
import functools
import linecache
import re
import tokenize

from gradsleuth.facts.findings import Finding
from gradsleuth.facts.subjects import Site
from gradsleuth.rules import catalogue, wording

_COMMENT = re.compile(r"#\s*gradsleuth\s*:\s*ignore\b\s*(?:\[(?P<names>[^\]]*))?", re.IGNORECASE)
_EVERY_RULE = "*"


def apply(finding: Finding) -> Finding | None:
    """Return the finding, or None if it is suppressed. A comment that names an unknown rule adds a detail to it."""
    for place in filter(None, (finding.location, *finding.related)):
        for name in _suppressions(place.file).get(place.line, ()):
            try:
                if name == _EVERY_RULE or finding.rule in catalogue.matching(
                    name, with_experiments=finding.rule not in catalogue.rules()
                ):
                    return None
            except ValueError as error:
                remark = f"the comment on {wording.line(Site(place.file, place.line))} has no effect: {error}"
                finding = dataclasses.replace(finding, details=(*finding.details, remark))
    return finding


@functools.lru_cache(maxsize=32)
def _suppressions(file: str) -> dict[int, list[str]]:
    """Return the suppressed rule names by line. A comment covers its whole statement, since formatters move it."""
    lines, found = linecache.getlines(file), dict[int, list[str]]()
    if not any(map(_COMMENT.search, lines)):
        return found
    first_line, names = None, list[str]()
    # The file may have been edited since it ran. Comments that come before a syntax error still count.
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(functools.partial(next, iter(lines), "")):
            if token.type == tokenize.COMMENT:
                if first_line is not None and (match := _COMMENT.search(token.string)):
                    given = _EVERY_RULE if match["names"] is None else match["names"]
                    names += [name.strip(" '\"") for name in given.split(",") if name.strip()]
            elif token.type == tokenize.NEWLINE:
                found |= dict.fromkeys(range(first_line or 0, token.end[0] + 1) if names else (), names)
                first_line, names = None, []
            elif token.string.strip():
                first_line = first_line or token.start[0]
    return found
