"""Redact the arguments of a command."""

import re
from collections.abc import Iterator, Sequence

from gradsleuth.redaction import credentials, messages, python_code
from gradsleuth.redaction.credentials import REDACTED

_RUNS_CODE = re.compile(r"-[a-z]{0,3}c")  # This matches `python -c` and `bash -lc`.
_ASSIGNMENT = re.compile(r"[+~]{0,2}([\w./-]+)=(.*)", re.DOTALL)  # Hydra puts a plus or a tilde before some names.
_FLAG = re.compile(r"-[\w.-]+|login")
_USER_AND_PASSWORD = re.compile(r"(?:-u|--user) [^\s:]+:((?![\\/]|\d+$).+)")


def redact(command: Sequence[str]) -> list[str]:
    words = list(command)
    for index, secret in secrets(command):
        words[index] = words[index].removesuffix(secret) + REDACTED
    is_code = [False, *(_RUNS_CODE.fullmatch(word) for word in words)]
    return [messages.redact(python_code.redact(w) if code else w) for w, code in zip(words, is_code, strict=False)]


def secrets(command: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yield the position of each argument that ends in a secret, with that secret."""
    for index, (before, word) in enumerate(zip(["", *command], command, strict=False)):
        given = None if _RUNS_CODE.fullmatch(before) else _ASSIGNMENT.fullmatch(word)
        if _FLAG.fullmatch(before) and not word.startswith("-") and credentials.is_secret(before, word):
            yield index, word
        elif user := _USER_AND_PASSWORD.fullmatch(f"{before} {word}"):
            yield index, user[1]
        elif given and credentials.is_secret(given[1], given[2]):
            yield index, given[2]
