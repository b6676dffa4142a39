"""Read the user's modules without their strings and comments, so that `gradsleuth compare` can tell what changed."""

from __future__ import annotations

import os
import re
import sys
import sysconfig
import types
import zlib
from collections.abc import Iterator

import gradsleuth

MAX_FILES = 256  # The names of this many modules are kept.

_NOT_THE_USERS = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(gradsleuth.__file__) + os.sep)
_PRIVATE = (
    r"#[^\n]*"
    r'|"""(?:[^\\]|\\.)*?"""'
    r"|'''(?:[^\\]|\\.)*?'''"
    r'|"(?:[^"\\\n]|\\.)*"'
    r"|'(?:[^'\\\n]|\\.)*'"
    r"|(?<![\w.])\d{10,}\b"
)
_FIELD = r"(?<!\{)\{([A-Za-z_][\w.]*(?:\([\w., ]*\))?)(?=[:!}])"  # The variables and calls in an f-string are code.


def user_modules() -> Iterator[str]:
    """Yield the file of each imported module that belongs neither to Python nor to an installed package."""
    for module in list(sys.modules.values()):
        file = vars(module).get("__file__") if type(module) is types.ModuleType else None
        if type(file) is str and f"-packages{os.sep}" not in file and not file.startswith(_NOT_THE_USERS):
            yield from [file] * file.endswith(".py")


def masked(code: str) -> str:
    """Drop the comments, and replace each string and long number by 12 bits of a hash. Lines keep their numbers.

    That is enough to see that a string has changed, and too little to confirm a guess of it.
    """

    def mask(match: re.Match[str]) -> str:
        text = match[0]
        if text[0] == "#":
            return ""
        quotes, digest = '"""' if "\n" in text else '"', zlib.crc32(text.strip("\"'").encode(errors="replace"))
        fields = re.findall(_FIELD, text) if code[match.start() - 1 : match.start()] in ("f", "F") else []
        return (
            f"{quotes}~{digest & 0xFFF:03x}"
            + "".join(f"{{{each}}}" for each in fields)
            + "\n" * text.count("\n")
            + quotes
        )

    return re.sub(_PRIVATE, mask, code, flags=re.DOTALL)
