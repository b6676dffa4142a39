"""Tell weights that are kept on the host on purpose, to save the device's memory, from ones that were left there."""

import ast
from collections.abc import Iterable, Sequence

from gradsleuth.analysis.code import source
from gradsleuth.facts.subjects import Parameter, Site

MIN_MATRICES = 3  # A line that copies this many matrices goes through layers. Two may be a table of sines and cosines.


def is_likely(site: Site | None, parameters: Iterable[Parameter], shapes: Sequence[tuple[int, ...]]) -> bool:
    """Return whether the line offloads, given the parameters that it copies and the shape of each distinct tensor."""
    # `model.to()` would move a layer's own weights, so a program that copies them one by one has chosen to.
    if any(each.declared and not each.unregistered and (each.made_at or each.layer) for each in parameters):
        return True
    function, owner = source.enclosing(site, ast.FunctionDef), source.enclosing(site, ast.ClassDef)
    words = " ".join([source.line(site), function.name if function else "", owner.name if owner else ""])
    return sum(len(shape) > 1 for shape in shapes) >= MIN_MATRICES or "offload" in words.lower()
