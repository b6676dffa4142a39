"""Group the edits between two versions of a program into changes that can be tried one at a time."""

import collections
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from gradsleuth.comparison import edits, names
from gradsleuth.comparison.edits import Edit
from gradsleuth.facts.comparison import ChangedLine, FileChange
from gradsleuth.facts.findings import Place
from gradsleuth.redaction import redact

MAX_CODE_BYTES = 1 << 19  # A longer Python file is generated. It is changed as a whole, and is not quoted.
MAX_SETTINGS_BYTES = 1 << 14  # A longer file of settings holds data, and is treated in the same way.
MIN_MOVED_LENGTH = 8  # A shorter line, such as `else:`, may be removed here and added there by coincidence.

_SETTINGS = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet", ".sh")
_NEVER_READ = re.compile(r"\.(md|rst|ipynb|lock)$|/(LICENSE|README|\.git)[^/]*(/.*)?$")
_IMPORT = re.compile(r"\s*(import|from)\s|\s*$")
_SEED = re.compile(r"""(?i)((?:seed(?:_all|_everything)?|random_state)\b["']?(?:: int|,.*default)?\s*[=:( ]\s*)\d+""")


class _File:
    """The lines of both versions. The old ones have the new names, so that a rename makes no edit."""

    def __init__(self, change: FileChange, renames: dict[str, str]) -> None:
        self.change, self.path, texts = change, change.paths[1], _texts(change)
        self.is_python, self.is_text = self.path.endswith(".py"), texts is not None
        self.texts = old, new = texts or ("", "")
        self.lines = _lines(names.renamed(old, renames) if self.is_python else old), _lines(new)
        self.is_whole = texts is None or None in change.contents
        self.edits = [Edit(range(len(self.lines[0])), range(len(self.lines[1])))]
        self.layout: list[Edit] = []
        if not self.is_whole:
            self.edits, self.layout = edits.split(*self.lines, is_python=self.is_python)
        self.quoted = [_quoted(text, self.is_python) for text in self.texts]

    def place(self, side: int, index: int) -> Place:
        return Place(self.change.paths[side], index + 1, source=self.quoted[side][index].rstrip())

    def content(self, made: Collection[Edit]) -> bytes | None:
        if self.is_whole:
            return self.change.contents[bool(made)]
        return edits.apply(*self.lines, [*made, *self.layout]).encode()


_Part = tuple[_File, Edit]


@dataclass(eq=False)
class CodeChange:
    """Edits that belong together, such as a new variable and its uses, or the two ends of a move."""

    parts: list[_Part]
    title: str = ""
    """What the change is, if its lines do not say that."""
    known_lines: list[ChangedLine] = field(default_factory=list)

    def rows(self, side: int) -> list[tuple[_File, int]]:
        """Return the file and index of each line that it removes (side 0) or adds (side 1), other than comments."""
        rows = ((file, index) for file, edit in self.parts for index in edit[side])
        return [(file, index) for file, index in rows if file.lines[side][index].strip()[:1] not in ("", "#")]

    def text(self, side: int) -> list[str]:
        return [file.lines[side][index].strip() for file, index in self.rows(side)]

    @property
    def only_moves(self) -> bool:
        return bool(self.text(0)) and sorted(self.text(0)) == sorted(self.text(1))

    def lines(self) -> list[ChangedLine]:
        """Return the lines, with the edited ones first and imports last. Moved lines count only if all are such."""
        texts = [self.text(0), self.text(1)]
        rows = [
            [row for row, text in zip(self.rows(side), texts[side], strict=True) if text not in texts[1 - side]]
            for side in (0, 1)
        ]
        rows = rows if any(rows) else [self.rows(0), self.rows(1)]
        old, new = ([file.place(side, index) for file, index in rows[side]] for side in (0, 1))
        pairs = edits.similar(*([file.lines[side][index] for file, index in rows[side]] for side in (0, 1)))
        single = [[(file, edit[side][0]) for side in (0, 1)] for file, edit in self.parts if {*map(len, edit)} == {1}]
        for a, b in ((rows[0].index(x), rows[1].index(y)) for x, y in single if x in rows[0] and y in rows[1]):
            pairs += [(a, b)] * all(a != x and b != y for x, y in pairs)
        pairs = [(0, 0)] if len(old) == len(new) == 1 else sorted(pairs, key=lambda pair: pair[1])
        found: list[ChangedLine] = [(old[a], new[b]) for a, b in pairs]
        found += [(None, place) for index, place in enumerate(new) if all(index != b for _, b in pairs)]
        found += [(place, None) for index, place in enumerate(old) if all(index != a for a, _ in pairs)]
        found.sort(key=lambda line: all(_IMPORT.match(place.source) for place in line if place))
        whole = [(None, Place(file.path, 1)) for file, _ in self.parts if not file.is_text]
        return [*self.known_lines, *found, *whole]


class Changes:
    def __init__(self, files: Iterable[FileChange]) -> None:
        files = [*files]
        code = (texts for each in files if each.paths[1].endswith(".py") and (texts := _texts(each)))
        self._renames = names.renames(code)
        self._files = [_File(each, self._renames) for each in files]
        parts = [(file, edit) for file in self._files for edit in file.edits]
        self.seeds = [CodeChange([part]) for part in parts if _changes_seed(*part)]
        """These only give a seed another value. No version is made with them."""
        self._parts = [part for part in parts if not _changes_seed(*part)]
        self.has_layout = any(file.layout for file in self._files)

    def in_order(self, imported: Collection[str] | None = None) -> list[CodeChange]:
        """Return the changes in an order in which each needs only earlier ones. `imported` has real paths."""

        def is_read(file: _File) -> bool:
            if file.is_python:
                return imported is None or any(os.path.realpath(path) in imported for path in file.change.paths)
            return not _NEVER_READ.search(file.path)

        found = sorted(map(CodeChange, self._groups([part for part in self._parts if is_read(part[0])])), key=_rank)
        if self._renames:
            title = "the renaming of " + ", ".join(f"{a} to {b}" for a, b in [*self._renames.items()][:3])
            title += f" and {len(self._renames) - 3} more" * (len(self._renames) > 3)
            found.insert(0, CodeChange([], title, [*self._renamed_lines()][:1]))
        if unread := [part for part in self._parts if not is_read(part[0])]:
            found.append(CodeChange(unread, "the changes to documents, and to modules that are not imported"))
        return found

    def version(self, made: Collection[CodeChange]) -> Iterator[tuple[str, bytes | None, int]]:
        """Yield the path, content and mode of each file after these changes. A renamed file has both its names."""
        for file in self._files:
            own = [edit for change in made for other, edit in change.parts if other is file]
            content = file.content(own) if made else file.change.contents[0]
            for path in dict.fromkeys(file.change.paths):
                yield path, content, file.change.mode

    def newest(self) -> Iterator[tuple[str, bytes | None, int]]:
        """Yield the files in which the version with all changes differs from the new one, which is in their seeds."""
        for file in dict.fromkeys(change.parts[0][0] for change in self.seeds):
            yield file.path, file.content([edit for other, edit in self._parts if other is file]), file.change.mode

    def place_now(self, place: Place | None) -> Place | None:
        """Return where the new version has a line of a version in between."""
        for file in self._files:
            if place is not None and os.path.realpath(place.file) in file.change.paths:
                same = [index for index, line in enumerate(file.quoted[1]) if line.strip() == place.source.strip()]
                return file.place(1, min(same, key=lambda index: abs(index + 1 - place.line))) if same else None
        return place

    def _renamed_lines(self) -> Iterator[ChangedLine]:
        for file in self._files:
            for index, (before, after) in enumerate(zip(_lines(file.texts[0]), file.lines[0], strict=True)):
                if before != after and after in file.lines[1]:
                    yield file.place(0, index), file.place(1, file.lines[1].index(after))

    def _groups(self, parts: list[_Part]) -> list[list[_Part]]:
        """Join the edits that share a moved line, or a name which is defined in only one version."""
        files = [*dict.fromkeys(file for file, _ in parts)]
        links: collections.defaultdict[str, set[int]] = collections.defaultdict(set)
        texts = [[CodeChange([part]).text(side) for part in parts] for side in (0, 1)]
        for side in (0, 1):
            others = set().union(*(names.words("".join(file.lines[1 - side])) for file in files))
            defined = {name for file in files for name in _defined(file, side)} - others
            elsewhere = {line for lines in texts[1 - side] for line in lines if len(line) >= MIN_MOVED_LENGTH}
            for index, lines in enumerate(texts[side]):
                file = parts[index][0]
                mentioned = names.words("\n".join(lines)) | (
                    {_stem(file.change.paths[side])} if file.is_whole else set()
                )
                moved = {line for line in lines if line not in texts[1 - side][index] and not _IMPORT.match(line)}
                for key in (mentioned & defined) | (moved & elsewhere):
                    links[key].add(index)
        groups = [{index} for index in range(len(parts))]
        for linked in links.values():
            joined = set().union(*(group for group in groups if group & linked))
            groups = [*(group for group in groups if not group & linked), joined]
        return [[parts[index] for index in group] for group in sorted(map(sorted, groups))]


def _texts(change: FileChange) -> tuple[str, str] | None:
    path, contents = change.paths[1], [each or b"" for each in change.contents]
    limit = MAX_CODE_BYTES if path.endswith(".py") else MAX_SETTINGS_BYTES if path.endswith(_SETTINGS) else -1
    try:
        is_text = stat.S_ISREG(change.mode) and max(map(len, contents)) <= limit
        return (contents[0].decode(), contents[1].decode()) if is_text else None
    except UnicodeDecodeError:
        return None


def _lines(text: str) -> list[str]:
    return [f"{line}\n" for line in text.replace("\r\n", "\n").removesuffix("\n").split("\n")] if text else []


def _quoted(text: str, is_python: bool) -> list[str]:
    lines = _lines(text)
    return redact("".join(lines), "source").split("\n") if is_python else [redact(redact(x, "source")) for x in lines]


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def _defined(file: _File, side: int) -> set[str]:
    text = "".join(file.lines[side])
    own = {_stem(file.change.paths[side])} if file.change.contents[1 - side] is None else set()
    if not file.is_python:
        return own | names.keys(text)
    # An import that is only added comes first, and one that is only removed comes last, so neither needs a link.
    edited = (file.lines[side][index] for edit in file.edits if edit.old and edit.new for index in edit[side])
    imported = names.words("".join(line for line in edited if _IMPORT.match(line))) - {"import", "from", "as"}
    options = names.keys("".join(line for line in file.lines[side] if line.lstrip()[:1] in "\"'" or "--" in line))
    return own | names.bound(text) | imported | options


def _changes_seed(file: _File, edit: Edit) -> bool:
    old, new = ([_SEED.sub(r"\1", file.lines[side][index]) for index in edit[side]] for side in (0, 1))
    if file.is_whole or old != new:
        return False
    # If another line keeps the same seed, the two may have to agree, as when inputs and labels are split apart.
    replaced = {match[0] for index in edit.old for match in _SEED.finditer(file.lines[0][index])}
    return replaced.isdisjoint(match[0] for match in _SEED.finditer(file.texts[1]))


def _rank(change: CodeChange) -> int:
    """Put first what only adds imports or files, and last what only removes them."""
    for side, rank in ((1, 0), (0, 2)):
        is_file = all(file.change.contents[1 - side] is None for file, _ in change.parts)
        if not change.text(1 - side) and (is_file or all(map(_IMPORT.match, change.text(side)))):
            return rank
    return 1
