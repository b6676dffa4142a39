"""Tell from the names in the source code what kind of data a line uses."""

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
_EVALUATION = re.compile(r"(eval|evaluation)\d*")
_TRAINING = re.compile(r"(train|training|tr|xtr|seen|fit|all|full)\d*")


@functools.lru_cache(maxsize=256)
def held_out_name(stack: tuple[Site, ...], loader_at: Site | None) -> str | None:
    """Return the variable whose name says that these calls are given validation or test data."""
    names = [*source.assigned(loader_at)]
    for inner, site in zip((None, *stack), stack, strict=False):
        names += data_names(site, None if inner is None else function_name(inner) or "")
        if found := _held_out(names):
            return found
    return None


@functools.lru_cache(maxsize=256)
def held_out_by_a_framework(stack: tuple[Site, ...], loader_at: Site | None) -> str | None:
    """Return the name that marks a framework's dataloader as validation or test data.

    Lightning gets that dataloader from a method, and the Hugging Face Trainer builds it from `eval_dataset`.
    """
    if loader_at is None:
        return None
    if (hook := function_name(loader_at)) in ("val_dataloader", "test_dataloader"):
        nodes = source.nodes_of(loader_at.file, ast.Attribute)
        kept = (node.attr for node in nodes if isinstance(node.ctx, ast.Store) and _SET.search(node.attr))
        unused = {name for name in kept if _held_out([name])}  # A demo may have only a training set.
        names = {node.attr for node in source.nodes_in(source.enclosing(loader_at, ast.FunctionDef), ast.Attribute)}
        return f"{hook}()" if unused and unused.isdisjoint(names) else None
    scorings = (call for call in source.calls(loader_at) if source.last_name(call.func) in _SCORES)
    given = any(call.args or call.keywords for call in scorings)
    if loader_at in stack and not given and frameworks.starts_framework(loader_at):
        return _held_out([frameworks.argument_name(loader_at.file, "eval_dataset") or ""])
    return None


def evaluation_name(stack: tuple[Site, ...], loader_at: Site | None) -> str | None:
    """Return a name such as `eval_x`. Unlike `val_x`, it is also given to training data that is scored on purpose."""
    calls = zip((None, *stack), stack, strict=False)
    given = [name for inner, site in calls for name in data_names(site, inner and (function_name(inner) or ""))]
    return _held_out([*source.assigned(loader_at), *given], _EVALUATION)


def data_names(site: Site | None, callee: str | None = None) -> list[str]:
    """Return the names that a line passes to its calls, or to its one call of `callee`, and that its loop runs over."""
    if site is None:
        return []
    calls = [call for call in source.calls(site) if source.last_name(call.func) not in _REPORTERS]
    if callee is not None:
        calls = [call for call in calls if source.last_name(call.func) == callee]
        if len(calls) != 1:
            return []
    loop = source.enclosing(site, ast.For)
    parts: list[ast.AST] = [part for call in calls for part in (*call.args, *call.keywords)]
    parts += [loop.iter] if loop is not None else []
    parts += [node for node in source.nodes_of(site.file, ast.comprehension) if node.iter.lineno == site.line]
    # A variable that is called `dev` is a device, and not a development set.
    nodes = [node for part in parts for node in ast.walk(part) if getattr(node, "id", "") != "dev"]
    names = [source.last_name(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute)]
    strings = [node.value for node in nodes if isinstance(node, ast.Constant)]
    return [name for name in (*names, *strings) if isinstance(name, str)]


def function_name(site: Site | None) -> str | None:
    function = source.enclosing(site, ast.FunctionDef)
    return function.name if function is not None else None


def _held_out(names: Iterable[str], pattern: re.Pattern[str] = _HELD_OUT) -> str | None:
    """Return the first name that suggests validation or test data, unless any suggests training data or a mask."""
    words = {name: re.findall(r"[a-z]+\d*", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()) for name in names}
    if any(_TRAINING.fullmatch(word) or word == "mask" for each in words.values() for word in each):
        return None
    return next((name for name, each in words.items() if any(map(pattern.fullmatch, each))), None)
