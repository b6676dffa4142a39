"""`# gradsleuth: ignore[rule]` sets aside the findings that point at its statement."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import linecache
import re
import tokenize

from gradsleuth.facts.findings import Finding
from gradsleuth.rules import catalogue

_COMMENT = re.compile(r"#\s*gradsleuth\s*:\s*ignore\b\s*(?:\[(?P<names>[^\]]*))?", re.IGNORECASE)
_EVERY_RULE = "*"


def apply(finding: Finding) -> Finding | None:
    """None if it is set aside. If a comment on one of its lines names no rule, the finding says so."""
    for place in filter(None, (finding.location, *finding.related)):
        for name in _waivers(place.file).get(place.line, ()):
            try:
                if name == _EVERY_RULE or finding.rule in catalogue.matching(name):
                    return None
            except ValueError as error:
                remark = f"the comment on line {place.line} has no effect: {error}"
                finding = dataclasses.replace(finding, details=(*finding.details, remark))
    return finding


@functools.lru_cache(maxsize=32)
def _waivers(file: str) -> dict[int, list[str]]:
    """By line. A comment covers the whole of its statement, since formatters move it about in one."""
    lines, found = linecache.getlines(file), dict[int, list[str]]()
    if not any(map(_COMMENT.search, lines)):
        return found
    first, names = None, list[str]()
    with contextlib.suppress(tokenize.TokenError, SyntaxError):  # Edited since. What came before still counts.
        for token in tokenize.generate_tokens(functools.partial(next, iter(lines), "")):
            if token.type == tokenize.COMMENT:
                if first is not None and (match := _COMMENT.search(token.string)):
                    given = _EVERY_RULE if match["names"] is None else match["names"]
                    names += [name.strip(" '\"") for name in given.split(",") if name.strip()]
            elif token.type == tokenize.NEWLINE:
                found |= dict.fromkeys(range(first or 0, token.end[0] + 1) if names else (), names)
                first, names = None, []
            elif token.string.strip():
                first = first or token.start[0]
    return found
