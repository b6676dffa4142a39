"""Redact any text that is not Python code: a message, a shell command, or what a literal or a comment holds.

Each pattern can start only at the beginning of a word, or cannot fail once it has started, so the time is linear.
"""

import functools
import re

from gradsleuth.redaction import credentials
from gradsleuth.redaction.credentials import MIN_RANDOM, REDACTED, Secrecy

MAX_JUDGED = 256  # A value is judged by this many of its first characters.

_PRIVATE_KEY = re.compile(r"(-----BEGIN [A-Z ]{0,24}PRIVATE KEY[A-Z ]{0,8}-----)(.+?)(?=-----END|\Z)", re.DOTALL)
_TOKEN = re.compile(
    r"(?<![A-Za-z\d])(?:"
    r"(?:hf|api_org|gh[pousr]|npm|gsk|r8)_[A-Za-z\d]{16,}|[sr]k_(?:live|test)_\w{16,}"
    r"|(?:github_pat_|wandb_v1_|glpat-|sk-|xox[a-z]-|xapp-|pypi-AgE|nvapi-|AIza|GOCSPX-|dckr_pat_)[\w-]{16,}"
    r"|(?:AKIA|ASIA)[A-Z\d]{16,}|dapi[a-f\d]{32,}|(?:eyJ|ya29\.)[\w.=-]{24,}"
    r")|(?<=\d:)AA[\w-]{30,}"
)
_WEBHOOK = re.compile(r"(hooks\.slack\.com/\w{1,16}/|/api/webhooks/|\.office\.com/webhook\w{0,4}/)[\w/@-]+")
_URL = re.compile(r"""(?<=://)[^\s"'`]+""")
_HOST_AND_PATH = re.compile(r"[^/:@]*(:\d*|:\{[^{}]*\})?/")
_QUERY = re.compile(r"""(?<=[?&])([\w.%-]+)=([^\s"'`&#?]+)""")
_SIGNING = re.compile(r"(?i)(sig|signature|hmac|code|policy|sas|jwt|credential|key-pair-id|accesskeyid|key|token)$")
_BEARER = re.compile(r"(?i)\b(bearer +)([\w.~+/=-]{6,})")
_USER = re.compile(r"""((?<!\S)(?:-u|--user)[ =]["']?[^\s:"']+:)(?![\\/]|\d+(?!\S))[^\s"']+""")
_RUN = re.compile(rf"[\w+/-]{{{MIN_RANDOM},}}={{0,2}}", re.ASCII)
_CHUNK = re.compile(rf"[A-Za-z\d]{{{MIN_RANDOM},}}")
_ONE_CASE = re.compile(r"[a-z\d]{32,}|[A-Z\d]{32,}")
_DIGITS = re.compile(r"\d+")
_EMAIL = re.compile(r"(?<![\w.+%-])([\w.+%-]+)@([A-Za-z\d-]+(?:\.[A-Za-z\d-]+)+)(/?)")
_FILE_TYPES = ("py", "pt", "pth", "ckpt", "png", "jpg", "json", "yaml", "txt", "csv", "weight", "bias")
_NAMED = re.compile(r"""(?<![\w.-])([\w.-]+)(?:\\?["']\]?)?( {0,8}[=:] {0,8}| is | +)(?![=:])""")
_VALUE = re.compile(
    r"""(?:[rbf]?\\?(["']))?(?i:(?:bearer|basic|token|apikey) +)?"""
    r"""(?P<value>(?(1)(?:(?!\\?\1).)*|[^\s"'`;&]*))"""
)
_WORD_OR_FIGURE = re.compile(r"[A-Za-z][a-z-]*|[-+.,\de%]+|//.*")
_HEADER_VALUE = re.compile(r"""(["']?)(?P<value>[^"'\n]*)""")


@functools.lru_cache(maxsize=4096)
def redact(text: str) -> str:
    text = _named_values(redact_unmistakable(text))
    text = _USER.sub(rf"\1{REDACTED}", text)
    text = _RUN.sub(_random, text)
    return _EMAIL.sub(_email, text) if "@" in text else text


def redact_unmistakable(text: str) -> str:
    """Redact the secrets that look like nothing else, in a message or in code."""
    text = _PRIVATE_KEY.sub(lambda match: match[1] + REDACTED + "\n" * match[2].count("\n"), text)
    text = _TOKEN.sub(lambda match: match[0] if _is_words(match[0]) else REDACTED, text)
    text = _BEARER.sub(lambda match: match[0] if _is_words(match[2]) else match[1] + REDACTED, text)
    text = _WEBHOOK.sub(rf"\1{REDACTED}", text)
    return _QUERY.sub(_query, _URL.sub(_user_information, text))


def _is_words(text: str) -> bool:
    return text.islower() and not _DIGITS.search(text) and max(map(len, re.split(r"[-_.]", text))) < MIN_RANDOM


def _user_information(match: re.Match[str]) -> str:
    """Redact the `user:password` of each URL. People leave a slash or an at sign in a password unescaped."""
    parts = match[0].split("://")
    for index, url in enumerate(parts):
        end = url.find("/", url.find("@"))
        user, at, _ = url[: end if end >= 0 else None].rpartition("@")
        if at and user != "git" and not _HOST_AND_PATH.match(user):
            parts[index] = REDACTED + url[len(user) :]
    return "://".join(parts)


def _query(match: re.Match[str]) -> str:
    level = Secrecy.CERTAIN if _SIGNING.search(match[1]) else credentials.secrecy(match[1])
    return f"{match[1]}={REDACTED}" if credentials.is_secret_at(level, match[2]) else match[0]


def _named_values(text: str) -> str:
    """Redact the value in `name=value`, `name: value`, `"name": "value"`, `--name value` and `name is value`."""
    kept, position = [], 0
    for named in _NAMED.finditer(text):
        name, separator = named[1], named[2].strip()
        level = credentials.secrecy(name)
        if level is Secrecy.NONE or named.start() < position:
            continue
        pattern = _HEADER_VALUE if name.lower().endswith("cookie") and separator == ":" else _VALUE
        judged = pattern.match(text, named.end(), named.end() + MAX_JUDGED)
        if judged is None:
            continue
        value = judged["value"] if judged[1] else judged["value"].rstrip(",.:)]") or judged["value"]
        is_flag = name.startswith("-")
        if not (judged[1] or is_flag or separator == "="):  # This may be a sentence, as in "the password is wrong".
            is_label = separator == ":" and level is Secrecy.CERTAIN and not value.startswith("//")
            is_stated = separator and (level is Secrecy.CERTAIN or name.lower() == "token")
            level = level if is_label or (is_stated and not _WORD_OR_FIGURE.fullmatch(value)) else Secrecy.POSSIBLE
        elif not (separator or is_flag):
            level = Secrecy.POSSIBLE
        if credentials.is_secret_at(level, value) and not (is_flag and not separator and value.startswith("-")):
            whole = pattern.match(text, named.end()) or judged
            start, end = whole.span("value")
            kept += [text[position:start], REDACTED]
            position = end if end - start > len(judged["value"]) else start + len(value)
    return "".join(kept) + text[position:]


def _random(match: re.Match[str]) -> str:
    """Redact a random string, or else the random parts of a path. A hash in hexadecimal digits stays."""
    run = match[0]
    is_base36 = _ONE_CASE.fullmatch(run) and run.lower().strip("0123456789abcdef") and len(_DIGITS.findall(run)) > 3
    if is_base36 or credentials.looks_random(run):
        return REDACTED
    return _CHUNK.sub(lambda chunk: REDACTED if credentials.looks_random(chunk[0]) else chunk[0], run)


def _email(match: re.Match[str]) -> str:
    """Redact an address, but not a folder that is named after one, `model@v1.2`, `icon@2x.png` or `git@github.com`."""
    user, ending = match[1], match[2].rpartition(".")[2]
    is_address = ending.isalpha() and len(ending) > 1 and (ending not in _FILE_TYPES or match[2].count(".") > 1)
    return REDACTED if is_address and not match[3] and user not in ("git", REDACTED) else match[0]
