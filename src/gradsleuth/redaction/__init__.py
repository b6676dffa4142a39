"""Take secrets out of all that gradsleuth writes or shows. docs/safety.md lists what counts as one.

Every layer may import this package, and it imports only the standard library. Redacting twice changes nothing more.
"""

import dataclasses
import enum
import re
from typing import Any, TypeVar

from gradsleuth.redaction import commands, credentials, known, messages, python_code
from gradsleuth.redaction.credentials import REDACTED

T = TypeVar("T")

_ATOMS = frozenset({int, float, bool, type(None)})
_QUOTED = re.compile(r"""(?<!\w)(["'])([^"'\n]*)\1""")

# A path in these fields must still lead to its file. The key of a finding is the name of its rule, and a path.
_PATH_FIELDS = ("file", "directory", "loss_file", "key")
_PATH = re.compile(r"[/\\]|[A-Za-z]:\\|[a-z]+/[a-z-]+@")


def redact(value: T, field: str = "") -> T:
    """Return a copy of a text, or of nested containers and dataclasses, without secrets.

    `field` names what the value is, as the keys and the fields within it do.
    """
    replace_known = known.replacer()

    def walk(value: Any, field: object) -> Any:
        if isinstance(value, str):
            if isinstance(value, enum.Enum):
                return value
            if field == "source":
                return python_code.redact(replace_known(value))
            if field in _PATH_FIELDS and _PATH.match(value):
                return replace_known(value)
            is_secret = type(field) is str and field not in _PATH_FIELDS and credentials.is_secret(field, value)
            return REDACTED if is_secret else messages.redact(replace_known(value))
        if isinstance(value, list | tuple):
            if field == "command" and all(type(each) is str for each in value):
                return commands.redact([replace_known(each, alone=True) for each in value])
            items = [each if type(each) in _ATOMS else walk(each, field) for each in value]
            return getattr(value, "_make", type(value))(items)
        if isinstance(value, dict):
            return {walk(name, None): walk(each, name) for name, each in value.items()}
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = (each.name for each in dataclasses.fields(value))
            return dataclasses.replace(value, **{name: walk(getattr(value, name), name) for name in names})
        return value

    redacted: T = walk(value, field or None)
    return redacted


def redact_report(text: str) -> str:
    """Redact a text that mixes messages with lines of code, in which `a@b.to` and `token=name` must stay."""
    return messages.redact_unmistakable(known.replacer()(text))


def redact_exception(text: str) -> str:
    """Redact the text of an exception. What it quotes may be the user's data, such as a key or a sample's file."""

    def replace(match: re.Match[str]) -> str:
        return match[0] if match[2].isidentifier() and "KeyError" not in text else f"{match[1]}{REDACTED}{match[1]}"

    return redact(_QUOTED.sub(replace, text))
