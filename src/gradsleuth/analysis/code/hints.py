"""Find hints in the source code about what no step shows: how the data was prepared, and why tensors are moved."""

import ast
import re
from collections.abc import Collection, Iterable

from gradsleuth.analysis.code import naming, source
from gradsleuth.facts.subjects import Site

MAX_HOPS = 4  # At most this many assignments are followed from a model's call back to its raw data.

_PREPARES = re.compile(r"tensor\(|from_numpy|Tensor\(|\.float\(\)|astype|/ ?\d")
_INITIALISES = re.compile(r"init\.\w+_$|(weight|bias)(\.data)?\.(normal|uniform|fill|mul)_$")
_DATA = re.compile(r"(train_?)?(x|y|xs|ys|inputs|features|images|labels|targets|texts|tokens)(_?train)?", re.IGNORECASE)
_LABELS = re.compile(r"^y|label|target", re.IGNORECASE)
_DRAWS = re.compile(r"^\S*(randint|integers|choice|bernoulli|randn?)\(")
_PERMUTES = re.compile(r"(\w+)\[[\w.]*(?:randperm|permutation)\(|(?:[\w.]+\()?[\w.]*permutation\((\w+)\)")
_SPREADS = re.compile(r"std|var\b|sigma|norm\(|ptp|span|range|scale|max|sum\(|\bhi(gh)?\b", re.IGNORECASE)
_GUARDS = re.compile(r"eps|\de-\d|clamp|clip|where|\+ 1\b")


def unguarded_operation(file: str, excluded: Collection[Site | None], *, logarithm: bool) -> Site | None:
    """Return the first division by a spread or logarithm with no epsilon. If `logarithm` is set, logarithms win."""
    found = []
    for node in source.all_nodes(file):
        if isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, ast.Div):
            text = ast.unparse(node.right if isinstance(node, ast.BinOp) else node.value)
            if _SPREADS.search(text) and not _GUARDS.search(text):
                found.append((logarithm, Site(file, node.lineno)))
        elif isinstance(node, ast.Call) and source.last_name(node.func) in ("log", "log2", "log10"):
            text = ast.unparse(node)
            if not _GUARDS.search(text) and not text.startswith(("self.", "math.")):
                found.append((not logarithm, Site(file, node.lineno)))
    return min(((rank, site) for rank, site in found if site not in excluded), default=(0, None))[1]


def shuffles(file: str) -> list[Site]:
    """Return the lines that shuffle or sort something."""
    named = source.calls_to(file, "shuffle|permutation|randperm|sorted|sort|sort_values|listdir|glob")
    samples = (call for call in source.nodes_of(file, ast.Call) if source.last_name(call.func) == "sample")
    frames = (Site(file, call.lineno) for call in samples if any(each.arg == "frac" for each in call.keywords))
    return sorted({*named, *frames})


def definitions(file: str, names: Iterable[str]) -> list[Site]:
    """Return the lines that assign these names."""
    wanted = set(names)
    stores = (node for node in source.all_nodes(file) if isinstance(node, ast.Name | ast.Attribute))
    found = (node for node in stores if isinstance(node.ctx, ast.Store) and source.last_name(node) in wanted)
    return sorted({Site(file, node.lineno) for node in found})


def in_place_statement(function: Site | None) -> Site | None:
    """Return the first statement of a function that changes an array in place."""
    body = source.enclosing(function, ast.stmt)
    methods = ((source.last_name(call.func) or "", call) for call in source.nodes_in(body, ast.Call))
    lines = [call.lineno for name, call in methods if name.endswith("_") and not name.endswith("__")]
    lines += [node.lineno for node in source.nodes_in(body, ast.Subscript) if isinstance(node.ctx, ast.Store)]
    lines += [node.lineno for node in source.nodes_in(body, ast.AugAssign)]
    return Site(function.file, min(lines)) if function and lines else None


def stores_in_self(function: Site | None) -> bool:
    """Return whether a method writes to `self` by name, as a cache does, and not through a view by mistake."""
    body = source.enclosing(function, ast.stmt)
    compounded = {node.target for node in source.nodes_in(body, ast.AugAssign)}
    items = (node for node in source.nodes_in(body, ast.Subscript) if node not in compounded)
    written = [node.value for node in items if isinstance(node.ctx, ast.Store)]
    for call in source.nodes_in(body, ast.Call):
        written += [keyword.value for keyword in call.keywords if keyword.arg == "out"]
        written += [call.func] if source.last_name(call.func) in ("copy_", "add", "append") else []
    return any(ast.unparse(each).startswith("self.") for each in written)


def slices_a_batch(site: Site | None) -> bool:
    """Return whether a line takes a slice that is meant to move.

    Its start is then a variable, or its end is the stride of the loop around it or is named as a batch size.
    """
    loop = source.enclosing(site, ast.For)
    ranges = source.nodes_in(loop.iter, ast.Call) if loop is not None else []
    strides = {ast.unparse(call.args[2]) for call in ranges if len(call.args) == 3}
    return any(
        source.nodes_in(start, ast.Name) or end in strides or re.search(r"batch|\bbs\b", end, re.IGNORECASE)
        for start, end in _slices(site)
    )


def _slices(site: Site | None) -> list[tuple[ast.expr | None, str]]:
    """Return the start, and the text of the end, of each slice along a first axis in the statement on a line."""
    statement = source.enclosing(site, ast.stmt)
    if isinstance(statement, ast.For | ast.While | ast.If | ast.With):
        return []
    indices = (node.slice for node in source.nodes_in(statement, ast.Subscript))
    firsts = (index.elts[0] if isinstance(index, ast.Tuple) and index.elts else index for index in indices)
    return [(part.lower, ast.unparse(part.upper)) for part in firsts if isinstance(part, ast.Slice) and part.upper]


def origins(site: Site | None) -> list[Site]:
    """Follow a line's variables back, and return the nearest assignment that makes tensors of data or scales it."""
    if site is None:
        return []
    wanted, found, seen = set(naming.data_names(site)), [], set[int]()
    for _ in range(MAX_HOPS):
        bindings = [b for b in _bindings(site.file) if b[0] & wanted and b[2] not in seen]
        seen.update(line for _, _, line in bindings)
        found += [line for _, value, line in bindings if _PREPARES.search(ast.unparse(value))]
        wanted |= {node.id for _, value, _ in bindings for node in source.nodes_in(value, ast.Name)}
    return [Site(site.file, line) for line in found[:1]]


def _bindings(file: str) -> list[tuple[set[str], ast.expr, int]]:
    """Return the assigned names, the value and the line of each assignment and `for` loop in a file."""
    found = []
    for node in source.all_nodes(file):
        if isinstance(node, ast.Assign | ast.For):
            targets, value = (node.targets, node.value) if isinstance(node, ast.Assign) else ([node.target], node.iter)
            names = {part.id for target in targets for part in source.nodes_in(target, ast.Name)}
            found.append((names, value, node.lineno))
    return found


def initialisers(file: str) -> list[Site]:
    """Return the lines that set weights or biases by hand."""
    calls = source.nodes_of(file, ast.Call)
    return sorted({Site(file, call.lineno) for call in calls if _INITIALISES.search(ast.unparse(call.func))})


def resets_weights(site: Site | None) -> bool:
    """Return whether the file has code that can give a model fresh weights in place."""
    if site is None or initialisers(site.file):
        return True
    return any(node.attr in ("reset_parameters", "apply") for node in source.nodes_of(site.file, ast.Attribute))


def shuffled_apart(file: str) -> list[Site]:
    """Return the lines that shuffle or split inputs without their labels, or labels without their inputs."""
    found = []
    for call in source.nodes_of(file, ast.Call):
        name, seeded = source.last_name(call.func), any(each.arg == "random_state" for each in call.keywords)
        if name in ("shuffle", "permutation", "train_test_split") and len(call.args) == 1 and not seeded:
            given = call.args[0].value if isinstance(call.args[0], ast.Subscript) else call.args[0]
            if _DATA.fullmatch(source.last_name(given) or ""):
                found.append(Site(file, call.lineno))
    return sorted(found)


def slice_in_loop(stack: Iterable[Site]) -> Site | None:
    """Return the first statement that takes a slice in the innermost loop around these calls, up to the call."""
    for site in stack:
        loop = source.enclosing(site, (ast.For, ast.While))
        if isinstance(loop, ast.For | ast.While):
            lines = (Site(site.file, node.lineno) for node in loop.body if node.lineno <= site.line)
            return next(filter(_slices, lines), None)
    return None


def permutes_a_copy_of_labels(file: str) -> bool:
    """Return whether the labels alone are permuted, and kept beside the originals, as for a permutation test."""
    found = [(names, match) for names, value, _ in _bindings(file) if (match := _PERMUTES.match(ast.unparse(value)))]
    permuted = [(names, match[1] or match[2]) for names, match in found]
    return len(permuted) == 1 and all(_LABELS.search(name) and name not in names for names, name in permuted)


def draws_labels(file: str) -> bool:
    """Return whether the labels are random on purpose, and the inputs are not made from them."""
    bindings = _bindings(file)
    drawn = {name for names, value, _ in bindings if _DRAWS.search(ast.unparse(value)) for name in names}
    used = {source.last_name(part.slice) for _, value, _ in bindings for part in source.nodes_in(value, ast.Subscript)}
    return any(map(_LABELS.search, drawn - used))


def moved_names(site: Site | None) -> list[str]:
    """Return the names on which a line calls `to()` or `cuda()`."""
    functions = (call.func for call in source.calls(site))
    moves = (each for each in functions if isinstance(each, ast.Attribute) and each.attr in ("to", "cuda"))
    return [ast.unparse(each.value) for each in moves if isinstance(each.value, ast.Name | ast.Attribute)]
