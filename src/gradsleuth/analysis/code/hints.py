"""What the program's text suggests about data that was prepared before any step could be watched."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterable

from gradsleuth.analysis.code import naming, source
from gradsleuth.facts.subjects import Site

MAX_HOPS = 4  # Assignments between a model's call and its raw data.

_PREPARES = re.compile(r"tensor\(|from_numpy|Tensor\(|\.float\(\)|astype|/ ?\d")
_INITIALISES = re.compile(r"init\.\w+_$|(weight|bias)(\.data)?\.(normal|uniform|fill|mul)_$")
_DATA = re.compile(r"(train_?)?(x|y|xs|ys|inputs|features|images|labels|targets|texts|tokens)(_?train)?", re.IGNORECASE)
_LABELS = re.compile(r"^y|label|target", re.IGNORECASE)
_DRAWS = re.compile(r"^\S*(randint|integers|choice|bernoulli|randn?)\(")
_BATCH = re.compile(r"batch_?size|\bbs\b|\bbatch\s*[\]:]", re.IGNORECASE)
_SPREADS = re.compile(r"std|var\b|sigma|norm\(|ptp|span|range|scale|max|sum\(|\bhi(gh)?\b", re.IGNORECASE)
_GUARDS = re.compile(r"eps|\de-\d|clamp|clip|where|\+ 1\b")


def unguarded(file: str, innocent: Collection[Site | None], *, logarithm: bool) -> Site | None:
    """The first division by a spread, or logarithm, that has no epsilon."""
    found = []
    for node in source.everything(file):
        if isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, ast.Div):
            text = ast.unparse(node.right if isinstance(node, ast.BinOp) else node.value)
            if _SPREADS.search(text) and not _GUARDS.search(text):
                found.append((logarithm, Site(file, node.lineno)))
        elif isinstance(node, ast.Call) and source.last_name(node.func) in ("log", "log2", "log10"):
            text = ast.unparse(node)
            if not _GUARDS.search(text) and not text.startswith(("self.", "math.")):
                found.append((not logarithm, Site(file, node.lineno)))
    return min(((rank, site) for rank, site in found if site not in innocent), default=(0, None))[1]


def shuffles(file: str) -> list[Site]:
    """The lines that put something in another order."""
    names = ("shuffle", "permutation", "randperm", "sorted", "sort", "sort_values", "listdir", "glob")
    calls = (node for node in source.everything(file) if isinstance(node, ast.Call))
    found = (call for call in calls if source.last_name(call.func) in names or _is_shuffled_frame(call))
    return sorted({Site(file, call.lineno) for call in found})


def _is_shuffled_frame(call: ast.Call) -> bool:
    return source.last_name(call.func) == "sample" and any(keyword.arg == "frac" for keyword in call.keywords)


def splits(file: str) -> list[Site]:
    """The lines that divide a dataset."""
    names = ("random_split", "train_test_split", "Subset", "KFold", "StratifiedKFold", "SubsetRandomSampler")
    calls = (node for node in source.everything(file) if isinstance(node, ast.Call))
    return sorted({Site(file, call.lineno) for call in calls if source.last_name(call.func) in names})


def definitions(file: str, names: Iterable[str]) -> list[Site]:
    """The lines that assign these names."""
    wanted = set(names)
    stores = (node for node in source.everything(file) if isinstance(node, ast.Name | ast.Attribute))
    found = (node for node in stores if isinstance(node.ctx, ast.Store) and source.last_name(node) in wanted)
    return sorted({Site(file, node.lineno) for node in found})


def in_place_statement(function: Site | None) -> Site | None:
    """The first statement of a function that changes an array where it lies."""
    body = source.around(function, ast.stmt)
    if function is None or body is None:
        return None
    lines = []
    for node in ast.walk(body):
        assigns = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
        method = source.last_name(node.func) or "" if isinstance(node, ast.Call) else ""
        if isinstance(node, ast.AugAssign) or assigns or (method.endswith("_") and not method.endswith("__")):
            lines.append(getattr(node, "lineno", function.line))
    return Site(function.file, min(lines)) if lines else None


def stores_in_self(function: Site | None) -> bool:
    """Whether a method writes to its object by name, as a cache does, and not through a view by mistake."""
    body = source.around(function, ast.stmt)
    nodes = list(ast.walk(body)) if body is not None else []
    compounded = {id(node.target) for node in nodes if isinstance(node, ast.AugAssign)}
    for node in nodes:
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store) and id(node) not in compounded:
            written: list[ast.expr] = [node.value]
        elif isinstance(node, ast.Call):
            written = [keyword.value for keyword in node.keywords if keyword.arg == "out"]
            written += [node.func] if source.last_name(node.func) in ("copy_", "add", "append") else []
        else:
            continue
        if any(ast.unparse(each).startswith("self.") for each in written):
            return True
    return False


def slices_a_batch(site: Site | None) -> bool:
    """Whether a line takes a slice that is meant to move: its start is a variable, or its end a batch size."""
    node = source.around(site, ast.stmt)
    for part in ast.walk(node) if node is not None and not isinstance(node, ast.For | ast.While | ast.If) else ():
        if isinstance(part, ast.Slice) and part.upper is not None:
            moving = part.lower is not None and any(isinstance(n, ast.Name) for n in ast.walk(part.lower))
            if moving or re.search(r"batch|\bbs\b", ast.unparse(part.upper), re.IGNORECASE):
                return True
    return False


def origins(site: Site | None) -> list[Site]:
    """Back from the variables used on a line, the assignments that turn raw data into tensors or scale it."""
    if site is None:
        return []
    wanted, found, seen = set(naming.data_names(site)), [], set[int]()
    for _ in range(MAX_HOPS):
        bindings = [b for b in _bindings(site.file) if b[0] & wanted and b[2] not in seen]
        seen.update(line for _, _, line in bindings)
        found += [line for _, value, line in bindings if _PREPARES.search(ast.unparse(value))]
        wanted |= {node.id for _, value, _ in bindings for node in ast.walk(value) if isinstance(node, ast.Name)}
    return [Site(site.file, line) for line in found[:1]]


def _bindings(file: str) -> list[tuple[set[str], ast.expr, int]]:
    found = []
    for node in source.everything(file):
        if isinstance(node, ast.Assign | ast.For):
            targets, value = (node.targets, node.value) if isinstance(node, ast.Assign) else ([node.target], node.iter)
            names = {part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)}
            found.append((names, value, node.lineno))
    return found


def initialisers(file: str) -> list[Site]:
    """The lines that set weights or biases by hand."""
    calls = (node for node in source.everything(file) if isinstance(node, ast.Call))
    return sorted({Site(file, call.lineno) for call in calls if _INITIALISES.search(ast.unparse(call.func))})


def resets_weights(site: Site | None) -> bool:
    """Whether this file has the means to give a model fresh weights in place."""
    nodes = source.everything(site.file) if site is not None else []
    resets = any(isinstance(n, ast.Attribute) and n.attr in ("reset_parameters", "apply") for n in nodes)
    return site is None or resets or bool(initialisers(site.file))


def shuffled_apart(file: str) -> list[Site]:
    """The lines that shuffle or split inputs without their labels, or labels without their inputs."""
    found = []
    for call in (node for node in source.everything(file) if isinstance(node, ast.Call)):
        name, seeded = source.last_name(call.func), any(each.arg == "random_state" for each in call.keywords)
        if name in ("shuffle", "permutation", "train_test_split") and len(call.args) == 1 and not seeded:
            given = call.args[0].value if isinstance(call.args[0], ast.Subscript) else call.args[0]
            if _DATA.fullmatch(source.last_name(given) or ""):
                found.append(Site(file, call.lineno))
    return sorted(found)


def stuck_slice(stack: Iterable[Site]) -> Site | None:
    """A statement that cuts a batch out afresh, in the innermost loop around these calls."""
    for site in stack:
        loop = source.around(site, (ast.For, ast.While))
        if isinstance(loop, ast.For | ast.While):
            lines = (Site(site.file, node.lineno) for node in loop.body if node.lineno <= site.line)
            return next((line for line in lines if slices_a_batch(line) and _BATCH.search(source.line(line))), None)
    return None


def draws_labels(file: str) -> bool:
    """Whether labels are random on purpose, and the inputs are not made from them."""
    bindings = _bindings(file)
    drawn = {name for names, value, _ in bindings if _DRAWS.search(ast.unparse(value)) for name in names}
    subscripts = (part for _, value, _ in bindings for part in ast.walk(value) if isinstance(part, ast.Subscript))
    used = {source.last_name(subscript.slice) for subscript in subscripts}
    return any(map(_LABELS.search, drawn - used))
