"""Read the results that two versions of a program print, since a metric may be computed where no tensor shows it."""

import re
from collections.abc import Collection

from gradsleuth.facts.comparison import Figure
from gradsleuth.redaction import source_files

MAX_FIGURES = 4  # This many printed results are compared.

_NUMBER = re.compile(
    r"(?<![\w/])([A-Za-z]\w*(?:[ /@-](?!tensor)[A-Za-z]\w*)?)"
    r"[ :='\"\t]+(?:tensor\(|np\.float\d+\()?(-?\d+\.(\d+))(?!\.?\w)"
)
_RESULT = re.compile(
    r"(?i)(?<![a-z])(acc|accuracy|score|f1|auc|auroc|precision|recall|err|error|result|val|valid|validation|test|eval"
    r"|top\d|bleu|ppl|perplexity|m?iou|map|mae|r?mse|r2|wer)(?![a-z])"
)
_NO_RESULT = re.compile(r"(?i)time|took|sec|speed|elapsed|mem|size|split|frac|ratio|interval|every")


def results(first: str, second: str, files: Collection[str]) -> list[Figure]:
    """Return the last value of each result that both outputs print equally often.

    Its name must be written in one of the program's `files`, so that no sample is ever quoted. Values that differ
    only in their number of digits, or as a fraction and a percentage, are made equal.
    """
    a, b = _values(first), _values(second)
    found = []
    for name in a:
        words = re.findall(r"\w+", name)
        if len(a[name]) == len(b.get(name, ())) and all(source_files.contain(files, word) for word in words):
            (x, x_error), (y, y_error) = a[name][-1], b[name][-1]
            is_same = any(
                abs(x * u - y * v) < 0.999 * (x_error * u + y_error * v) for u, v in ((1, 1), (100, 1), (1, 100))
            )
            found.append(Figure(f"{name}, as printed", x, x if is_same else y))
    return sorted(found, key=lambda figure: figure.first == figure.second)[:MAX_FIGURES]


def _values(output: str) -> dict[str, list[tuple[float, float]]]:
    """Return each result's values, with the most that rounding may have changed them."""
    found: dict[str, list[tuple[float, float]]] = {}
    for name, number, decimals in _NUMBER.findall(output):
        if _RESULT.search(name) and not _NO_RESULT.search(name):
            found.setdefault(name.strip(" /@-"), []).append((float(number), 0.5 * 10.0 ** -len(decimals)))
    return found
