"""Read the user's files in redacted form. A whole file is redacted at once, since a statement may span many lines."""

import functools
import itertools
import linecache
import re
from collections.abc import Iterable

from gradsleuth.redaction import python_code

MAX_FILES = 64
MAX_SEARCHED = 12  # A key is looked for in this many files. Reading one takes some milliseconds.
MAX_COUNTER = 1000  # A smaller key counts layers, classes or steps. A larger one may identify a sample or a person.
MAX_LINES = 20_000  # A longer file is generated, and would take about a second, so its lines are redacted one by one.

_COMPILED = (".so", ".pyd", ".pyc")
_WORD = re.compile(r"\w+")
_LITERAL = re.compile(r"""(?=["']([^"'\n]*)["'])""")


class _File:
    def __init__(self, lines: list[str]) -> None:
        self.lines = lines

    @functools.cached_property
    def redacted(self) -> list[str]:
        return python_code.redact.__wrapped__("".join(self.lines)).split("\n")

    @functools.cached_property
    def words(self) -> set[str]:
        return _words("".join(self.lines)) if len(self.lines) <= MAX_LINES else set()

    @functools.cached_property
    def redacted_words(self) -> set[str]:
        return _words("\n".join(self.redacted))


_files: dict[str, _File] = {}


def line(path: str, number: int) -> str:
    """Return a line without the secrets that its text and its statement show, or "" if there is no such line."""
    file = _read(path)
    if not 0 < number <= len(file.lines):
        return ""
    return (
        python_code.redact(file.lines[number - 1]) if len(file.lines) > MAX_LINES else file.redacted[number - 1]
    ).rstrip()


def contain(paths: Iterable[str], text: str) -> bool:
    """Return whether the text is a literal or a name in one of these files, and is still there after redaction."""
    return any(text in file.words and text in file.redacted_words for file in _first_files(paths))


def subscript(key: object, position: int, paths: Iterable[str]) -> str:
    """Return how to show the item at `position` of a dict. A key that is not in the source code is the user's data."""
    if not (type(key) is str or (type(key) is int and key.bit_length() < 64)):
        return "[...]"
    if (type(key) is int and abs(key) < MAX_COUNTER) or contain(paths, str(key)):
        return f"[{key!r}]"
    return f"[<key {position + 1}>]"


def _first_files(paths: Iterable[str]) -> Iterable[_File]:
    return map(_read, itertools.islice((path for path in paths if not path.endswith(_COMPILED)), MAX_SEARCHED))


def _read(path: str) -> _File:
    lines, file = linecache.getlines(path), _files.get(path)
    if file is None or file.lines is not lines:
        if len(_files) >= MAX_FILES:
            _files.clear()
        file = _files[path] = _File(lines)
    return file


def _words(code: str) -> set[str]:
    return {*_WORD.findall(code), *_LITERAL.findall(code)}
