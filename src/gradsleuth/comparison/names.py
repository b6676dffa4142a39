"""Read the names in source code: which it binds, which it mentions, and which a new version has renamed."""

import ast
import collections
import difflib
import re
from collections.abc import Iterable

from gradsleuth.comparison import edits

_TOKEN = re.compile(
    r"""#[^\n]*|\b[rRbB]?(?:\"\"\".*?\"\"\"|'''.*?''')|\"\"\".*?\"\"\"|'''.*?'''"""
    r"""|\b[fF]["']|"(?:[^"\\\n{}]|\\.)*"|'(?:[^'\\\n{}]|\\.)*'|\w+|\S""",
    re.DOTALL,
)
_KEY = re.compile(r"""^\s*["']?(\w+)["']?\s*[:=]|["']--([\w-]+)["']""", re.MULTILINE)


def words(text: str) -> set[str]:
    """Return the words outside comments. An option such as `--weight-decay` gives the name of its value."""
    text = re.sub(r"(?m)(^|\s)#.*", "", text)
    return {*re.findall(r"\w+", text), *(each.replace("-", "_") for each in re.findall(r"--([\w-]+)", text))}


def bound(code: str) -> set[str]:
    """Return the variables, attributes, parameters, functions and classes that Python code defines."""
    found = set()
    for node in ast.walk(edits.parse(code) or ast.Pass()):
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            found.add(node.id if isinstance(node, ast.Name) else node.attr)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            found.add(node.name)
        elif isinstance(node, ast.arg):
            found.add(node.arg)
    return found


def keys(text: str) -> set[str]:
    """Return the keys of a configuration file or of a dict, and the names of a script's options."""
    return {key or option.replace("-", "_") for key, option in _KEY.findall(text)}


def renames(versions: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return the new name of each that these Python files defined, and that has given way to a new one everywhere."""
    versions = [*versions]
    used = [{token for pair in versions for token in _TOKEN.findall(pair[side])} for side in (0, 1)]
    gone, fresh = ({name for pair in versions for name in bound(pair[side])} - used[1 - side] for side in (0, 1))
    votes: collections.Counter[tuple[str, str]] = collections.Counter()
    for old, new in ([text.splitlines() for text in pair] for pair in (versions if gone and fresh else ())):
        a, b = (
            [_TOKEN.findall(line) for line in lines if not names.isdisjoint(_TOKEN.findall(line))]
            for lines, names in ((old, gone), (new, fresh))
        )
        blank = [[" ".join("_" if t in gone or t in fresh else t for t in line) for line in each] for each in (a, b)]
        blocks = difflib.SequenceMatcher(None, blank[0], blank[1], autojunk=False).get_matching_blocks()
        equal = [(x + k, y + k) for x, y, size in blocks for k in range(size)]
        for x, y in equal or edits.similar(*blank):
            votes.update(pair for pair in zip(a[x], b[y], strict=False) if pair[0] in gone and pair[1] in fresh)
    found: dict[str, str] = {}
    for (before, after), _ in votes.most_common():
        if before not in found and after not in found.values():
            found[before] = after
    return found


def renamed(code: str, names: dict[str, str]) -> str:
    return _TOKEN.sub(lambda token: names.get(token[0], token[0]), code) if names else code
