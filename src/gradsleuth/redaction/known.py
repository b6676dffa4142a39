"""Remember the secrets that this process was given, in its environment or its arguments, and find them in any text."""

import functools
import os
import re
import sys
from collections.abc import Iterator

from gradsleuth.redaction import commands, credentials
from gradsleuth.redaction.credentials import REDACTED, Secrecy

MIN_LENGTH = 4  # A shorter value would match by chance.
MAX_SECRETS = 256

# A password may be an ordinary word or a number. Replacing "training" everywhere would garble the report, and thereby
# give the password away, so such a value is replaced only where it is quoted.
_ORDINARY = re.compile(r".{,5}|[A-Za-z][a-z_ -]{,14}|[\d.]{,7}")
_URL_PASSWORD = re.compile(r"[\w+]+://[^/:@]*:([^/]+)@")


class Replacer:
    def __init__(self, secrets: frozenset[str]) -> None:
        self.secrets = secrets
        self._longest_first = sorted(secrets, key=len, reverse=True)

    def __call__(self, text: str, *, alone: bool = False) -> str:
        """Replace the secrets. With `alone`, the text counts as quoted, as a command's argument does."""
        if alone and text in self.secrets:
            return REDACTED
        for secret in self._longest_first:
            if secret in text:
                for quote in "\"'" if _ORDINARY.fullmatch(secret) else ("",):
                    text = text.replace(quote + secret + quote, quote + REDACTED + quote)
        return text


_latest = Replacer(frozenset())


def replacer() -> Replacer:
    """Look for new secrets, since a program may load a `.env` file at any time. Those that it has removed are kept."""
    global _latest
    arguments = tuple(each for each in getattr(sys, "argv", None) or () if type(each) is str)
    found = {*_in_environment(), *_in_arguments(arguments)}
    found = {each for each in found if len(each) >= MIN_LENGTH and each not in REDACTED}
    if not found <= _latest.secrets:
        _latest = Replacer(frozenset(found | _latest.secrets if len(_latest.secrets) < MAX_SECRETS else found))
    return _latest


def _in_environment() -> Iterator[str]:
    for name in os.environ:  # This iterates over a copy of the names, so another thread may change them.
        if credentials.secrecy(name) is not Secrecy.NONE or name.endswith(("URL", "URI", "DSN")):
            yield from _in_variable(name, os.environ.get(name, "").strip())


@functools.lru_cache(maxsize=MAX_SECRETS)
def _in_variable(name: str, value: str) -> list[str]:
    if url := _URL_PASSWORD.match(value):
        return [url[1]]
    # Unlike a key in a program, a key in the environment is a credential, unless it reads like the name of a column.
    is_key = name.upper().endswith("_KEY") and not _ORDINARY.fullmatch(value)
    return [value] if credentials.is_secret_at(Secrecy.CERTAIN if is_key else credentials.secrecy(name), value) else []


@functools.lru_cache(maxsize=1)
def _in_arguments(arguments: tuple[str, ...]) -> list[str]:
    return [secret for _, secret in commands.secrets(arguments)]
