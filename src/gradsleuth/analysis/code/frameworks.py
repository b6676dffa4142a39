"""What the program's text tells a framework, which then does the work on a line of its own."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable, Iterable, Iterator

from gradsleuth.analysis.code import source
from gradsleuth.facts.subjects import Site

Finder = Callable[[str], Iterable[int]]
"""Gives the lines of a file that hold one setting."""

_STARTS = ("train", "evaluate", "predict", "validate", "test", "lr_find", "run")
_ADAPTER_LOADS = re.compile(r"PeftModel\w*\.from_pretrained$|\.load_adapter$")
_SHIFTS = re.compile(r"(\[|, )(\w+ \+ )?1:|roll\(")
_IGNORES = re.compile(r"-100|ignore", re.IGNORECASE)


@functools.lru_cache(maxsize=256)
def hands_over(site: Site | None, backward_at: Site | None = None) -> bool:
    """Whether all that this line does is to start a framework's loop, as `trainer.fit()` does."""
    for call in _statement_calls(site):
        if isinstance(call.func, ast.Attribute) and call.func.attr in ("fit", *_STARTS):
            if call.func.attr == "fit" or site == backward_at or "trainer" in ast.unparse(call.func.value).lower():
                return True
            if "Trainer" in source.line(trainer(site)):
                return True
    return False


def passes_a_batch_on(site: Site | None) -> bool:
    """As `model(**batch)` does, which shows nothing of what is in it."""
    return any(keyword.arg is None for call in source.calls(site) for keyword in call.keywords)


def trainer(site: Site | None) -> Site | None:
    """Where the object whose method this line calls is built."""
    methods = (call.func for call in _statement_calls(site) if isinstance(call.func, ast.Attribute))
    names = {source.last_name(method.value) for method in methods if method.attr in ("fit", *_STARTS)} - {None}

    def bindings(file: str) -> Iterator[int]:
        for node in source.everything(file):
            if isinstance(node, ast.Assign) and names & set(map(source.last_name, node.targets)):
                yield node.lineno

    return nearest(bindings, site)


def nearest(finder: Finder, site: Site | None) -> Site | None:
    """The last such line up to the end of this statement, or else the first after it."""
    if site is None:
        return None
    statement = source.around(site, ast.stmt)
    simple = isinstance(statement, ast.Expr | ast.Assign | ast.Return)
    end = (statement.end_lineno if simple and statement else None) or site.line
    lines = sorted(finder(site.file))
    found = [line for line in lines if line <= end][-1:] or lines[:1]
    return Site(site.file, found[0]) if found else None


def given(pattern: str, value: str = "") -> Finder:
    """A keyword argument, a dictionary's key or an assignment, by its name and a part of its value."""

    def find(file: str) -> Iterator[int]:
        for name, node, line in _settings(file):
            if re.fullmatch(pattern, name) and re.search(value, ast.unparse(node)):
                yield line

    return find


def called(pattern: str) -> Finder:
    def find(file: str) -> Iterator[int]:
        for node in source.everything(file):
            if isinstance(node, ast.Call) and re.fullmatch(pattern, source.last_name(node.func) or ""):
                yield node.lineno

    return find


def returned_by(*functions: str) -> Finder:
    def find(file: str) -> Iterator[int]:
        for node in source.everything(file):
            if isinstance(node, ast.FunctionDef) and node.name in functions:
                returns = [each.lineno for each in ast.walk(node) if isinstance(each, ast.Return)]
                yield max(returns, default=node.lineno)

    return find


def either(*finders: Finder) -> Finder:
    """The first that finds anything."""
    return lambda file: next((lines for finder in finders if (lines := list(finder(file)))), [])


shifted_labels = given(r"\w*(labels?|targets?)|y", _SHIFTS.pattern)
ignored_labels = given(r"\w*(labels?|targets?)\w*", f"(?i:{_IGNORES.pattern})")
adapter_settings = called(r"(\w*Lo[RrHK]a?|LoKr|IA3|Vera|B?OFT|Prompt\w+|PrefixTuning)Config")


def argument_name(file: str, keyword: str) -> str | None:
    """The variable that a file passes under this keyword, if it does so once."""
    nodes = source.everything(file)
    values = [node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == keyword]
    assigned = any(isinstance(n, ast.Attribute) and n.attr == keyword and isinstance(n.ctx, ast.Store) for n in nodes)
    return source.last_name(values[0]) if len(values) == 1 and not assigned else None


def frozen_adapter(files: Iterable[str]) -> Site | None:
    """The first line that has PEFT load an adapter for inference only, which is its default, or merge one away."""
    found = []
    for file in files:
        for node in source.everything(file):
            if isinstance(node, ast.Call):
                options = {keyword.arg: ast.unparse(keyword.value) for keyword in node.keywords}
                callee = ast.unparse(node.func)
                loads = _ADAPTER_LOADS.search(callee) and options.get("is_trainable") != "True"
                if loads or options.get("inference_mode") == "True" or callee.endswith(".merge_and_unload"):
                    found.append(Site(file, node.lineno))
    return min(found, default=None)


def _statement_calls(site: Site | None) -> list[ast.Call]:
    """Those that span this line. Python gives a chained call the line of its method's name."""
    nodes = source.everything(site.file) if site is not None else ()
    calls = (node for node in nodes if isinstance(node, ast.Call))
    return [call for call in calls if site is not None and site.line in (call.lineno, call.func.end_lineno)]


def _settings(file: str) -> Iterator[tuple[str, ast.expr, int]]:
    for node in source.everything(file):
        if isinstance(node, ast.keyword) and node.arg:
            yield node.arg, node.value, node.lineno
        elif isinstance(node, ast.Dict):
            for key, value in zip(node.keys, node.values, strict=True):
                if isinstance(key, ast.Constant) and isinstance(key.value, str):
                    yield key.value, value, key.lineno
        elif isinstance(node, ast.Assign):
            for target in node.targets:
                paired = isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple)
                pairs = zip(target.elts, node.value.elts, strict=False) if paired else [(target, node.value)]  # type: ignore[attr-defined]
                for part, value in pairs:
                    yield _target_name(part), value, node.lineno


def _target_name(target: ast.expr) -> str:
    """`labels` for `labels`, `self.labels`, `labels[:n]` and `batch["labels"][:n]`."""
    while isinstance(target, ast.Subscript):
        if isinstance(target.slice, ast.Constant) and isinstance(target.slice.value, str):
            return target.slice.value
        target = target.value
    return source.last_name(target) or ""
