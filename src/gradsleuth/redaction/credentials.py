"""Decide whether a value is a secret, from its own look and from the name that it is given to."""

import enum
import functools
import re

REDACTED = "REDACTED"

MAX_NAME = 100  # Only this many characters at the end of a name are read.
MIN_RANDOM = 20  # Characters in a row that can be told from a name by their look. Tokens have 20 or more.
MAX_RANDOM_PIECE = 3.0  # Random text changes its case, or turns to digits, about every second character.
MAX_READABLE_SHARE = 0.55  # Of random letters, a fifth fall into what could be words. A class name has more.
MIN_CASE_SHARE = 0.15  # Of Base64, 40% is in each case. A path or a model's name has few capitals.
MAX_SEPARATOR_SHARE = 0.125  # Of Base64, 3% is punctuation. A model's name has more.


class Secrecy(enum.IntEnum):
    """What a name says about its value."""

    NONE = 0
    POSSIBLE = 1
    """The name has other uses, as `key` has, so the value must look like a credential too."""
    LIKELY = 2
    """The name is `token`, or ends in it. A language model's tokens are short words, or are in brackets."""
    CERTAIN = 3


_SERVICES = (
    "api|access|secret|private|auth|oauth|bearer|refresh|session|account|license|signing|encryption|master|client|"
    "app|bot|hf|huggingface|hub|wandb|comet|neptune|mlflow|clearml|openai|anthropic|kaggle|github|gh|gitlab|slack|aws|"
    "azure|s3|ssh|db|smtp|ftp"
)
_TOKEN_ROLES = "pad|padding|eos|bos|eot|unk|sep|cls|class|mask|special|start|end|stop|image|next|last|first|per"
_ABOUT_A_SECRET = re.compile(
    r"_(file|path|dir|ids?|name|url|env|var|type|mode|method|len|length|size|count|header|field|prefix|sock|"
    r"weight|bias|loss)_$"
)
_CERTAIN = re.compile(
    rf"pass(word|wd|phrase)|secrets?_|_(pwd|credentials?|creds|authorization|cookie)_|_auth_$|"
    rf"_({_SERVICES})_?(key|token|pass|pw|pat)_"
)
_LIKELY = re.compile(r"token_$")
_OF_A_MODEL = re.compile(rf"_({_TOKEN_ROLES})_token_$")
_POSSIBLE = re.compile(r"(key|token)s?_|_(pass|pw|pat|auth|sig|signature|jwt|login)_")
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_UNPRONOUNCEABLE = re.compile(r"(?i)^[^aeiouy]+$|[^aeiouy]{4}|[jq][^aeiouw]")
_NAME_WORDS = re.compile(r"[A-Z]?[a-z][a-z\d]*|[A-Z][A-Z\d]*(?![a-z])|\d+")

# These values switch something on or off, or say where the secret is.
_NO_SECRET = re.compile(
    r"(?i:[][(){}.]*|true|false|none|null|yes|no|on|off|auto|[01]|(bearer|basic|token) ?(\{[^{}]*\})?)"
    r"|\{[^{}:]*\}|%s|\$[A-Z_]+|\$\{.*|\$\(.*"
)
_PATH = re.compile(r"(~|\.{0,2})/[\w./-]*|[\w./-]+\.(py|json|ya?ml|toml|txt|pem|env)")
_MODEL_TOKEN = re.compile(r"[<\[].*[>\]]|[-+.\de]{1,7}|\W*[A-Za-z]{0,5}\W*")
_UUID = re.compile(r"[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}")
_CHUNK = re.compile(r"[A-Za-z\d]{10,}")
_DIGITS = re.compile(r"\d+")


@functools.lru_cache(maxsize=4096)
def secrecy(name: str) -> Secrecy:
    """Judge a name in any style, such as `--hf-token`, `db.password`, `apiKey` or `X-Api-Key`."""
    words = f"_{'_'.join(_NAME_WORDS.findall(name[-MAX_NAME:])).lower()}_"
    if _ABOUT_A_SECRET.search(words):
        return Secrecy.NONE
    if _CERTAIN.search(words):
        return Secrecy.CERTAIN
    if _LIKELY.search(words) and not _OF_A_MODEL.search(words):
        return Secrecy.LIKELY
    return Secrecy.POSSIBLE if _POSSIBLE.search(words) else Secrecy.NONE


def is_secret(name: str, value: str) -> bool:
    return is_secret_at(secrecy(name), value)


def is_secret_at(level: Secrecy, value: str) -> bool:
    if level is Secrecy.NONE or _NO_SECRET.fullmatch(value) or (_PATH.fullmatch(value) and not looks_random(value)):
        return False
    if level is Secrecy.POSSIBLE:
        return bool(_UUID.fullmatch(value)) or any(map(_is_no_word, _CHUNK.findall(value)))
    return level is Secrecy.CERTAIN or not _MODEL_TOKEN.fullmatch(value)


def looks_random(text: str) -> bool:
    """Return whether this looks like random letters of both cases. A hash in hexadecimal digits does not."""
    if len(text) < MIN_RANDOM:
        return False
    pieces = _WORDS.findall(text)
    length = sum(map(len, pieces))
    readable = sum(
        len(each) for each in pieces if len(each) > 2 and each[-1].islower() and not _UNPRONOUNCEABLE.search(each)
    )
    return (
        min(sum(map(str.isupper, text)), sum(map(str.islower, text))) >= MIN_CASE_SHARE * len(text)
        and len(text) - length <= MAX_SEPARATOR_SHARE * len(text)
        and length < MAX_RANDOM_PIECE * len(pieces)
        and readable < MAX_READABLE_SHARE * len(text)
    )


def _is_no_word(chunk: str) -> bool:
    """A name such as `resnet50x4` or `InstanceNorm2d` has at most two numbers, and is not very long if it has any."""
    numbers = len(_DIGITS.findall(chunk))
    return numbers > 2 or (numbers > 0 and len(chunk) > 15) or looks_random(chunk)
