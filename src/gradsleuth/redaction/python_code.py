"""Redact the literals and comments of Python code. It need not be complete, since a record holds single lines."""

import functools
import re
from dataclasses import dataclass

from gradsleuth.redaction import credentials, messages
from gradsleuth.redaction.credentials import REDACTED, Secrecy

# A string that is not closed runs to the end of its line, or of the text. Numbers and most operators are skipped.
_TOKEN = re.compile(
    r"(?P<comment>#.*)"
    r"""|(?P<open>[rRbBfFuU]{0,2}(?:(?P<long>\"{3}|'{3})|(?P<short>["'])))"""
    r"(?P<body>(?(long)(?:(?!(?P=long))[^\\]|\\[\s\S]?)*|(?:(?!(?P=short))[^\\\n]|\\[\s\S]?)*))"
    r"(?(long)(?P=long)?|(?P=short)?)"
    r"|(?P<name>\w+)|\\\n|[=!:+]=|[=:,;()\[\]{}\n]"
)
_IS_KEY = re.compile(r" *:")
_FIELD = re.compile(r"(\{[^{}\n]*\})")
_KEYWORDS = frozenset({"in", "or", "and", "not", "if", "else", "return"})
_ANNOTATIONS = frozenset({"str", "bytes", "None", "Final", "SecretStr"})
_TAKES_A_SECRET = re.compile(r"(?i)login|authenticate|\w*auth|secret(str)?|(set|with)_?\w*(password|token|api_?key)")
_PASSES_ON = frozenset({"str", "bytes", "b64decode", "dedent", "field", "Field"})
_TAKES_A_DEFAULT = frozenset(
    {"get", "getenv", "setdefault", "putenv", "setenv", "add_argument", "option", "add_header"}
)


@dataclass
class _Bracket:
    inherited: Secrecy = Secrecy.NONE
    """This holds for each item that has no name of its own."""
    current: Secrecy = Secrecy.NONE
    """This holds for the item that is being read."""
    function: str = ""
    is_subscript: bool = False


@functools.lru_cache(maxsize=4096)
def redact(code: str) -> str:
    """Redact code, and keep its number of lines. A literal is judged by its text, and by the name it is given to."""
    stack, kept, position = [_Bracket()], [], 0
    name, previous = "", ""  # These are the latest name or string, and the latest token.
    for token in _TOKEN.finditer(code):
        text, bracket = token[0], stack[-1]
        if token["comment"]:
            kept += [code[position : token.start()], messages.redact(text)]
            position = token.end()
            continue
        if token["open"]:
            is_key = len(stack) > 1 and _IS_KEY.match(code, token.end())
            kept += [code[position : token.start("body")], _literal(token, Secrecy.NONE if is_key else bracket.current)]
            name, text, position = token["body"], '"', token.end("body")
        elif token["name"]:
            name = text
        elif text in "([{":
            stack.append(_opened(text, previous, bracket))
        elif text in ")]}":
            closed = stack.pop() if len(stack) > 1 else bracket
            name = name if closed.is_subscript else ""
        elif text in (",", ";") or (text == "\n" and len(stack) == 1):
            bracket.current = bracket.inherited
            if previous == '"' and bracket.function in _TAKES_A_DEFAULT:  # An example is `getenv("TOKEN", "...")`.
                bracket.current = bracket.inherited = max(bracket.inherited, credentials.secrecy(name))
            elif previous == '"' and name.startswith("--") and "=" not in name:
                bracket.current = credentials.secrecy(name)
            name = ""
        elif text.endswith(("=", ":")) and name not in _ANNOTATIONS:
            own = credentials.secrecy(name)
            bracket.current = max(own, bracket.inherited) if own or name in ("default", "value") else own
        previous = previous if text.endswith("\n") and len(stack) > 1 else text
    # A line from an earlier release's record may lie inside a long string, and show no quotes.
    return messages.redact_unmistakable("".join(kept) + code[position:])


def _opened(bracket: str, previous: str, outer: _Bracket) -> _Bracket:
    follows_a_value = (previous.isidentifier() and previous not in _KEYWORDS) or previous in (")", "]")
    if not follows_a_value or (bracket == "(" and previous in _PASSES_ON):
        return _Bracket(outer.current, outer.current)
    if bracket == "(" and _TAKES_A_SECRET.fullmatch(previous[-credentials.MAX_NAME :]):
        return _Bracket(Secrecy.CERTAIN, Secrecy.CERTAIN)
    return _Bracket(function=previous, is_subscript=bracket == "[")


def _literal(token: re.Match[str], level: Secrecy) -> str:
    """Redact what is between a literal's quotes. An f-string is judged without its fields."""
    body = token["body"]
    parts = _FIELD.split(body) if "f" in token["open"].lower() else [body]
    if credentials.is_secret_at(level, "".join(parts[::2])) and not body.startswith("--"):
        return REDACTED + "\n" * body.count("\n")
    return messages.redact(body)
