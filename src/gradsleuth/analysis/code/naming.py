"""What the names in the program's text say about the data on a line."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterable

from gradsleuth.analysis.code import frameworks, source
from gradsleuth.facts.subjects import Site

_REPORTERS = ("print", "append", "format", "log", "max", "min", "add_scalar", "info", "round", "len", "to")
_SCORES = ("evaluate", "predict")
_SET = re.compile(r"set|data|ds|split|^(val|valid|test)$")
_HELD_OUT = re.compile(r"(val|valid|validation|validate|test|dev|held|heldout|holdout|unseen|te|va|xte|xva|xval)\d*")
_TRAINING = re.compile(r"(train|training|tr|xtr|seen|fit|all|full)\d*")


@functools.lru_cache(maxsize=256)
def held_out_name(stack: tuple[Site, ...], loader_at: Site | None) -> str | None:
    """The variable whose name says that these calls are given validation or test data."""
    names = [*source.assigned(loader_at)]
    for inner, site in zip((None, *stack), stack, strict=False):
        names += data_names(site, None if inner is None else function_name(inner) or "")
        found = _held_out(names)
        if found is not None:
            return found
    return None


@functools.lru_cache(maxsize=256)
def held_out_by_a_framework(stack: tuple[Site, ...], loader_at: Site | None) -> str | None:
    """Lightning asks a method for its loader, and the Trainer builds one from `eval_dataset`."""
    if loader_at is None:
        return None
    if (hook := function_name(loader_at)) in ("val_dataloader", "test_dataloader"):
        nodes = (node for node in source.everything(loader_at.file) if isinstance(node, ast.Attribute))
        kept = (node.attr for node in nodes if isinstance(node.ctx, ast.Store) and _SET.search(node.attr))
        unused = {name for name in kept if _held_out([name])}  # A demo may have no other set.
        body = ast.walk(source.around(loader_at, ast.FunctionDef) or ast.Pass())
        names = {node.attr for node in body if isinstance(node, ast.Attribute)}
        return f"{hook}()" if unused and unused.isdisjoint(names) else None
    given = any(
        call.args or call.keywords for call in source.calls(loader_at) if source.last_name(call.func) in _SCORES
    )
    if loader_at in stack and not given and frameworks.hands_over(loader_at):
        return _held_out([frameworks.argument_name(loader_at.file, "eval_dataset") or ""])
    return None


def data_names(site: Site | None, callee: str | None = None) -> list[str]:
    """The variables that a line's calls are given, or its one call of `callee`, and that its loop runs over."""
    if site is None:
        return []
    calls = [call for call in source.calls(site) if source.last_name(call.func) not in _REPORTERS]
    if callee is not None:
        calls = [call for call in calls if source.last_name(call.func) == callee]
        if len(calls) != 1:
            return []
    loop = source.around(site, ast.For)
    parts: list[ast.AST] = [part for call in calls for part in (*call.args, *call.keywords)]
    parts += [loop.iter] if loop is not None else []
    parts += [
        n for n in source.everything(site.file) if isinstance(n, ast.comprehension) and n.iter.lineno == site.line
    ]
    nodes = [node for part in parts for node in ast.walk(part) if getattr(node, "id", "") != "dev"]  # A device.
    names = [source.last_name(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute)]
    strings = [node.value for node in nodes if isinstance(node, ast.Constant)]
    return [name for name in (*names, *strings) if isinstance(name, str)]


def function_name(site: Site | None) -> str | None:
    function = source.around(site, ast.FunctionDef)
    return function.name if function is not None else None


def _held_out(names: Iterable[str]) -> str | None:
    """The name that says that this is validation or test data, if none says that it is training data or a mask."""
    words = {name: re.findall(r"[a-z]+\d*", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()) for name in names}
    if any(_TRAINING.fullmatch(word) or word == "mask" for each in words.values() for word in each):
        return None
    return next((name for name, each in words.items() if any(map(_HELD_OUT.fullmatch, each))), None)
