"""Split the difference between two versions of a file into the smallest edits that each leave it valid."""

import ast
import difflib
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

MIN_SIMILARITY = 0.6  # A line is taken for an edited form of another from this ratio on, as difflib advises.
MAX_PAIRS = 2500  # Similar lines are looked for only in a block that has at most this many pairs of lines.


class Edit(NamedTuple):
    """The lines at the indices `old` are replaced by those at the indices `new`."""

    old: range
    new: range


def parse(code: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(code.removeprefix("\ufeff"))
    except (SyntaxError, ValueError, RecursionError):
        return None


def apply(old: list[str], new: list[str], edits: Iterable[Edit]) -> str:
    lines, done = [], 0
    for edit in sorted(edits, key=lambda each: (each.old.start, each.new.start)):
        lines += [*old[done : edit.old.start], *new[edit.new.start : edit.new.stop]]
        done = edit.old.stop
    return "".join([*lines, *old[done:]])


def split(old: list[str], new: list[str], *, is_python: bool) -> tuple[list[Edit], list[Edit]]:
    """Return the edits that may change what the file does, and those that change only its comments or layout."""
    opcodes = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    blocks = [Edit(range(a, b), range(c, d)) for tag, a, b, c, d in opcodes if tag != "equal"]
    original = _meaning("".join(old)) if is_python and blocks else None
    if original is None:
        return [piece for block in blocks for piece in _pieces(old, new, block)], []

    def is_layout(edit: Edit) -> bool:
        return _meaning(apply(old, new, [edit])) == original

    pieces = (piece for block in blocks for piece in ([block] if is_layout(block) else _pieces(old, new, block)))
    found: tuple[list[Edit], list[Edit]] = [], []
    for edit in _valid(old, new, pieces):
        found[is_layout(edit)].append(edit)
    return found


def similar(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """Return the indices of lines that are probably edited forms of each other, the most similar first."""
    pairs = itertools.product(range(len(old)), range(len(new))) if len(old) * len(new) <= MAX_PAIRS else ()
    ratios = ((difflib.SequenceMatcher(None, old[a].strip(), new[b].strip()).ratio(), a, b) for a, b in pairs)
    found: list[tuple[int, int]] = []
    for ratio, a, b in sorted(ratios, key=lambda each: -each[0]):
        if ratio >= MIN_SIMILARITY and all(a != x and b != y for x, y in found):
            found.append((a, b))
    return found


def _meaning(code: str) -> str | None:
    tree = parse(code)
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value = ast.Constant("")  # This is a docstring.
    return None if tree is None else ast.dump(tree)


def _pieces(old: list[str], new: list[str], block: Edit) -> Iterator[Edit]:
    """Split a block of changed lines at each line that has a counterpart. Lines that are indented anew stay joined."""
    a, b = block.old.start, block.new.start
    pairs = sorted(similar(old[a : block.old.stop], new[b : block.new.stop]))
    if len(block.old) == len(block.new) and all(x == y for x, y in pairs):
        pairs = [(index, index) for index in range(len(block.old))]
    for x, y in ((block.old[x], block.new[y]) for x, y in pairs):
        if y >= b and old[x].strip() != new[y].strip():
            yield from [Edit(range(a, x), range(b, y))] * (x > a or y > b)
            yield Edit(range(x, x + 1), range(y, y + 1))
            a, b = x + 1, y + 1
    yield from [Edit(range(a, block.old.stop), range(b, block.new.stop))] * (a < block.old.stop or b < block.new.stop)


def _valid(old: list[str], new: list[str], pieces: Iterable[Edit]) -> Iterator[Edit]:
    """Join successive edits until they can be made alone, and be undone alone, without a syntax error."""
    edit = None
    for piece in pieces:
        start = edit or piece
        edit = Edit(range(start.old.start, piece.old.stop), range(start.new.start, piece.new.stop))
        if parse(apply(old, new, [edit])) and parse(apply(new, old, [Edit(edit.new, edit.old)])):
            yield edit
            edit = None
    if edit is not None:
        yield edit
