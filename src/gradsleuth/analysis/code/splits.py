"""Find the line on which the data of an evaluation parts from the data of training."""

import ast
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from gradsleuth.analysis.code import naming, source
from gradsleuth.facts.subjects import Site

# A `valid_mask` usually marks what is not missing.
_HELD_OUT = re.compile(r"(^|_)(val|validation|test|heldout|holdout)(_|$)")
_TRAINING = re.compile(r"train|(^|_)tr(_|$)")
_ROWS = re.compile(r"mask|idx|ind|ids|rows|node|edge|pair|link|pos|data|set")


def split_line(evaluated: Sequence[Site], trained: Sequence[Site]) -> Site | None:
    """Return the assignment that makes both something which only the evaluation uses and something for training.

    Both arguments are stacks of calls. If no line makes both, return the one that makes the evaluation's own data.
    """
    files = dict.fromkeys(site.file for site in evaluated)
    sites = {node: Site(file, node.lineno) for file in files for node in source.nodes_of(file, ast.Assign)}
    nodes = sorted(sites, key=sites.__getitem__)
    for_training = set(_names(trained))
    for_training |= {name for name, _ in _sources(nodes, for_training, set())}
    own = [node for _, node in _sources(nodes, _names(evaluated), for_training)]
    found = next((node for node in own if not for_training.isdisjoint(_targets(node))), None)
    found = found or next((node for node in own if any(_held_out([name]) for name in _targets(node))), None)
    return sites[found] if found is not None else None


def held_out_name(stack: Sequence[Site]) -> str | None:
    """Return the name that marks the indices of the innermost line as validation or test data, if one does."""
    names = _indices(stack[:1])
    for inner, site in itertools.pairwise(stack):
        function = source.enclosing(inner, ast.FunctionDef)
        parameters = {each.arg for each in source.nodes_in(function, ast.arg)} - {"self"}
        if _held_out(names) or function is None or parameters.isdisjoint(names):
            break
        names += naming.data_names(site, None if function.name == "forward" else function.name)
    return _held_out(names)


def goes_through_splits(stack: Sequence[Site]) -> bool:
    """Return whether these lines are in a loop such as `for mask in (train_mask, val_mask, test_mask)`."""
    loops = (source.enclosing(site, ast.For) for site in stack)
    lists = (loop.iter for loop in loops if loop is not None and isinstance(loop.iter, ast.List | ast.Tuple))
    texts = ([ast.unparse(item).rpartition(".")[2] for item in each.elts] for each in lists)
    return any(all(_TRAINING.search(text) or _HELD_OUT.search(text) for text in each) for each in texts)


def _held_out(names: list[str]) -> str | None:
    if any(_TRAINING.search(name) for name in names):
        return None
    return next((name for name in names if _HELD_OUT.search(name) and _ROWS.search(name)), None)


def _indices(stack: Sequence[Site]) -> list[str]:
    statements = (source.enclosing(site, (ast.Assign, ast.Expr, ast.Return, ast.AugAssign)) for site in stack)
    indices = (node.slice for statement in statements for node in source.nodes_in(statement, ast.Subscript))
    return [name for index in indices for name in _read(index)]


def _names(stack: Sequence[Site]) -> list[str]:
    """Return the names that these lines use as indices or pass to calls."""
    return [*_indices(stack), *(name for site in stack for name in naming.data_names(site))]


def _sources(
    assignments: list[ast.Assign], names: Iterable[str], skipped: set[str]
) -> Iterator[tuple[str, ast.Assign]]:
    """Yield each name that these are computed from, nearest first, with the statements that assign it."""
    queue = [name for name in dict.fromkeys(names) if name not in skipped]
    for name in queue:
        for node in (each for each in assignments if name in _targets(each)):
            yield name, node
            queue += [each for each in dict.fromkeys(_read(node.value)) if each not in queue and each not in skipped]


def _targets(node: ast.Assign) -> list[str]:
    parts = (part for target in node.targets for part in (target.elts if isinstance(target, ast.Tuple) else [target]))
    names = (source.last_name(part.value if isinstance(part, ast.Subscript) else part) for part in parts)
    return [name for name in names if name is not None]


def _read(tree: ast.AST) -> list[str]:
    return [name for node in ast.walk(tree) if isinstance(node, ast.expr) and (name := source.last_name(node))]
