"""Counts, bytes and seconds as the user reads and writes them."""

import re

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) ?(?:([kmgt])(i?)b?|b|bytes)?", re.IGNORECASE)


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "3 calls of a loss". The word before the first preposition is plural."""
    head, *rest = re.split(r"(?= (?:of|in|on|to|from|with|between|for|that|whose) )", noun, maxsplit=1)
    if count != 1:
        head = re.sub(r"(?<=[^aeiou])y$", "ie", head) + ("es" if re.search(r"(s|(?<!epo)ch|sh|x)$", head) else "s")
    return "".join([f"{count:,} {head}", *rest])


def size(count: float) -> str:
    """Return a number of bytes as text, in decimal units, such as "1.25 GB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if abs(count) < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def parse_size(text: str) -> int | None:
    """Return the bytes that the text stands for, or None if it is not a size. GB is 10^9 bytes, and GiB is 2^30."""
    found = _SIZE.fullmatch(text.strip())
    if found is None:
        return None
    return round(float(found[1]) * float((1024 if found[3] else 1000) ** _POWERS[(found[2] or "").lower()]))


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:,.1f} s"
