"""Read the settings in `[tool.gradsleuth]`, from the nearest pyproject.toml that has that table."""

import difflib
import json
import sys
from pathlib import Path
from typing import Any

from gradsleuth._imports import StandardImports
from gradsleuth.facts.settings import AUDITS, LEVELS

FILE = "pyproject.toml"
KEYS: dict[str, type] = {
    "select": list,
    "ignore": list,
    "audit": list,
    "steps": int,
    "deep": bool,
    "deep-at": str,
    "hang-after": float,
    "time-limit": float,
    "fail-on": str,
    "stop-on": str,
    "github": bool,
    "out": Path,
    "json": Path,
    "html": Path,
    "sarif": Path,
    "tensorboard": Path,
}
_CHOICES = {"audit": AUDITS, "fail-on": LEVELS, "stop-on": LEVELS}
_TYPE_NAMES = {list: "a list of names", int: "a whole number", float: "a number", bool: "true or false"}


def settings(start: Path | None = None) -> dict[str, Any]:
    """Return the settings by key, searching from `start` upwards. Relative paths start at the file's folder.

    Raises:
        ValueError: If the table cannot be read, or has an unknown key, an unknown rule or an invalid value.
    """
    try:
        start = (start or Path()).absolute()
    except FileNotFoundError:  # The working folder has been deleted.
        return {}
    for file in (folder / FILE for folder in (start, *start.parents)):
        try:
            table = _table(file)
            if table is not None:
                return dict(_entry(key, value, file.parent) for key, value in table.items())
        except ValueError as error:
            raise ValueError(f"{file}: {error}") from error
    return {}


def _table(file: Path) -> dict[str, Any] | None:
    """Return the file's `[tool.gradsleuth]` table, or None if it has none."""
    try:
        data = file.read_bytes()
    except OSError:  # The file does not exist, or belongs to another user.
        return None
    # A file that does not mention gradsleuth is never parsed, so its errors stop nothing. Zero bytes are dropped, so
    # that settings saved as UTF-16 get the error below and are not silently ignored.
    if b"gradsleuth" not in data.replace(b"\0", b""):
        return None
    with StandardImports():
        if sys.version_info >= (3, 11):
            import tomllib
        else:
            import tomli as tomllib
    try:
        tools = tomllib.loads(data.decode("utf-8-sig")).get("tool", {})
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"the file is not UTF-8 (see line {line}), which TOML requires; save it as UTF-8") from error
    table = tools.get("gradsleuth") if isinstance(tools, dict) else None
    if not isinstance(table, dict | None):
        raise ValueError("tool.gradsleuth must be a table: write [tool.gradsleuth]")
    return table


def _entry(given: str, value: Any, folder: Path) -> tuple[str, Any]:
    """Validate one setting, and return its key and its value in their normal forms."""
    from gradsleuth.rules import catalogue

    key = given.lower().replace("_", "-")
    if key not in KEYS:
        raise ValueError(f"[tool.gradsleuth] has no key '{given}'; {_hint(key, tuple(KEYS))}")
    kind = KEYS[key]
    if kind is list and isinstance(value, str):
        value = [value]
    elif key == "deep-at":
        value = ",".join(map(str, value if isinstance(value, list) else [value]))
    accepted = {float: (int, float), Path: (str,)}.get(kind, (kind,))
    if type(value) not in accepted or (kind is list and not all(isinstance(item, str) for item in value)):
        raise ValueError(f"{given} takes {_TYPE_NAMES.get(kind, 'a string')}, not {json.dumps(value, default=str)}")
    if key in _CHOICES:
        words = [word.lower() for word in (value if kind is list else [value])]
        for word in set(words) - set(_CHOICES[key]):
            raise ValueError(f"{given} cannot be '{word}'; {_hint(word, _CHOICES[key])}")
        value = words if kind is list else words[0]
    elif kind is list:
        catalogue.named(value)
    return key, folder / Path(value).expanduser() if kind is Path else value


def _hint(word: str, known: tuple[str, ...]) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    return f"did you mean '{close[0]}'?" if close else f"choose from {', '.join(known)}"
