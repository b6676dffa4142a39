"""Find the settings that the source code gives to a framework, which then runs the training loop in its own code."""

import ast
import functools
import re
from collections.abc import Callable, Iterable, Iterator

from gradsleuth.analysis.code import source
from gradsleuth.facts.subjects import Site

Finder = Callable[[str], Iterable[int]]
"""A finder takes a file, and returns the lines that hold one setting."""

_STARTS = ("fit", "train", "evaluate", "predict", "validate", "test", "lr_find", "run")
_ADAPTER_LOADS = re.compile(r"PeftModel\w*\.from_pretrained$|\.load_adapter$")


@functools.lru_cache(maxsize=256)
def starts_framework(site: Site | None, backward_at: Site | None = None) -> bool:
    """Return whether the line only starts a framework's loop, as `trainer.fit()` does."""
    for method in _start_methods(site):
        named = method.attr == "fit" or "trainer" in ast.unparse(method.value).lower()
        if named or site == backward_at or "Trainer" in source.line(trainer(site)):
            return True
    return False


def unpacks_arguments(site: Site | None) -> bool:
    """Return whether the line unpacks keyword arguments, as `model(**batch)` does, which hides what it passes."""
    return any(keyword.arg is None for call in source.calls(site) for keyword in call.keywords)


def trainer(site: Site | None) -> Site | None:
    """Return the line that builds the trainer whose loop this line starts."""
    names = {source.last_name(method.value) for method in _start_methods(site)} - {None}
    assignments = source.nodes_of(site.file, ast.Assign) if site is not None else ()
    lines = [node.lineno for node in assignments if names & set(map(source.last_name, node.targets))]
    return nearest(lambda _: lines, site)


def nearest(finder: Finder, site: Site | None) -> Site | None:
    """Return the finder's last line up to the end of the statement at `site`, or else its first line after that."""
    if site is None:
        return None
    statement = source.enclosing(site, ast.stmt)
    simple = isinstance(statement, ast.Expr | ast.Assign | ast.Return)
    end = (statement.end_lineno if simple and statement else None) or site.line
    lines = sorted(finder(site.file))
    found = [line for line in lines if line <= end][-1:] or lines[:1]
    return Site(site.file, found[0]) if found else None


def given(pattern: str, value: str = "") -> Finder:
    """Return a finder of keyword arguments, dictionary keys and assignments, by name and by a part of the value."""
    return lambda file: (
        at for key, node, at in settings(file) if re.fullmatch(pattern, key) and re.search(value, ast.unparse(node))
    )


def called(pattern: str) -> Finder:
    return lambda file: (site.line for site in source.calls_to(file, pattern))


def returned_by(*functions: str) -> Finder:
    return lambda file: (
        max((each.lineno for each in source.nodes_in(node, ast.Return)), default=node.lineno)
        for node in source.nodes_of(file, ast.FunctionDef)
        if node.name in functions
    )


def either(*finders: Finder) -> Finder:
    """Return a finder that uses the first of these finders that finds anything."""
    return lambda file: next((lines for finder in finders if (lines := list(finder(file)))), [])


shifted_labels = given(r"\w*(labels?|targets?)|y", r"(\[|, )(\w+ \+ )?1:|roll\(")
ignored_labels = given(r"\w*(labels?|targets?)\w*", r"(?i:-100|ignore)")
adapter_settings = called(r"(\w*Lo[RrHK]a?|LoKr|IA3|Vera|B?OFT|Prompt\w+|PrefixTuning)Config")


def argument_name(file: str, keyword: str) -> str | None:
    """Return the variable that a file passes under this keyword, if it does so exactly once."""
    values = [node.value for node in source.nodes_of(file, ast.keyword) if node.arg == keyword]
    assigned = any(n.attr == keyword and isinstance(n.ctx, ast.Store) for n in source.nodes_of(file, ast.Attribute))
    return source.last_name(values[0]) if len(values) == 1 and not assigned else None


def frozen_adapter(files: Iterable[str]) -> Site | None:
    """Return the first line on which PEFT loads an adapter for inference only, as it does by default, or merges one."""
    found = []
    for file in files:
        for call in source.nodes_of(file, ast.Call):
            options = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}
            callee = ast.unparse(call.func)
            loads = _ADAPTER_LOADS.search(callee) and options.get("is_trainable") != "True"
            if loads or options.get("inference_mode") == "True" or callee.endswith(".merge_and_unload"):
                found.append(Site(file, call.lineno))
    return min(found, default=None)


def _start_methods(site: Site | None) -> list[ast.Attribute]:
    """Return the methods called on this line that may start a loop. A chained call has the line of its method."""
    if site is None:
        return []
    called = (c.func for c in source.nodes_of(site.file, ast.Call) if site.line in (c.lineno, c.func.end_lineno))
    return [method for method in called if isinstance(method, ast.Attribute) and method.attr in _STARTS]


def settings(file: str) -> Iterator[tuple[str, ast.expr, int]]:
    """Yield the name, the value and the line of each keyword argument, dictionary key and assignment."""
    for node in source.all_nodes(file):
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
    """Return the name that is assigned: `labels` for `self.labels`, `labels[:n]` or `batch["labels"][:n]`."""
    while isinstance(target, ast.Subscript):
        if isinstance(target.slice, ast.Constant) and isinstance(target.slice.value, str):
            return target.slice.value
        target = target.value
    return source.last_name(target) or ""
