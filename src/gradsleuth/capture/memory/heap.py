"""Walk from the program's variables to the objects that they hold, without running any of its code."""

from __future__ import annotations

import collections
import functools
import gc
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradsleuth.capture.core import module_inspection, values
from gradsleuth.capture.core.frames import Author, authors, outward
from gradsleuth.capture.core.object_inspection import AttributeLayout, local_variables, user_file
from gradsleuth.facts.subjects import Site
from gradsleuth.redaction import source_files

MAX_OBJECTS = 20_000  # Walking this many takes about 0.3 s, and is enough for a model of two thousand layers.
END_ITEMS = 48  # This many items are taken from each end of a long container, as a sample of the rest.
MAX_FOREIGN = 3  # The walk stops after this many library objects in a row. Only loggers and registries lie deeper.
MAX_PATH_LENGTH = 200  # The walk stops at a path of this many characters, so that it leaves a long linked list.
KEY = ".keys()[*]"

# These sets hold the identities of types, because hashing a class runs its metaclass's code.
_ATOMS = frozenset(map(id, (int, float, complex, bool, str, bytes, type(None), range, types.BuiltinFunctionType)))
_PLAIN = frozenset(map(id, (dict, collections.OrderedDict, list, tuple, set)))
_SEQUENCES = (list, tuple, collections.deque, set, frozenset)
_OPAQUE = frozenset(map(id, (functools.partial, type(functools.cache(print)), itertools.cycle)))
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")

Edge = tuple[str, str, Any]
"""The exact path from an owner to an object, the same path with `*` for any index, and the object."""


class HeapObject(NamedTuple):
    thing: Any
    path: str
    pattern: str
    scope: Site | None
    weight: float = 1.0
    """The number of similar objects that this one represents, if a container on its path was sampled."""
    capacity: int | None = None
    """The `maxlen` of a deque on the path."""
    foreign: int = 0
    """The number of library objects in a row at the end of the path."""
    keyed: bool = False
    """A mapping on the path has tensors as keys."""


class HeapWalk:
    """The walk is breadth first, so that each object gets its shortest name. Use it inside `values.unobserved`."""

    def __init__(self, max_objects: int = MAX_OBJECTS, running: Iterable[str] = ()) -> None:
        """`running` has the files of the frames whose variables are walked."""
        self.seen: dict[int, str] = {}
        """The pattern of each object that is not a tensor, by the object's identity."""
        self.aliases: dict[str, set[str]] = collections.defaultdict(set)
        self.files: dict[str, None] = {}
        self.remaining = max_objects
        self._layouts: dict[int, AttributeLayout] = {}
        self._sources = dict.fromkeys(running)
        """A path shows a dict's key only if it is in one of these files."""

    def objects(self, roots: Iterable[HeapObject]) -> Iterator[HeapObject]:
        queue = collections.deque(roots)
        self._sources |= dict.fromkeys(root.scope.file for root in queue if root.scope is not None)
        while queue and self.remaining > 0:
            found = queue.popleft()
            thing, self.remaining = found.thing, self.remaining - 1
            kind = type(thing)
            if not issubclass(kind, Tensor):
                if id(thing) in self.seen:
                    self.aliases[self.seen[id(thing)]].add(found.pattern.rpartition(".")[2])
                    continue
                self.seen[id(thing)] = found.pattern
            yield found
            layout = self._layouts.get(id(kind)) or self._layouts.setdefault(id(kind), AttributeLayout(kind))
            file = layout.file or _file_of(thing)
            if file is not None:
                self.files[file] = self._sources[file] = None
            if len(found.path) < MAX_PATH_LENGTH:
                queue.extend(self._children(found, kind, layout, file is not None))

    def _children(self, found: HeapObject, kind: type, layout: AttributeLayout, is_users: bool) -> list[HeapObject]:
        thing, path, pattern, scope, weight, capacity, foreign, keyed = found
        edges: list[Edge]
        if issubclass(kind, Tensor):
            gradient = values.gradient_of(thing) if thing._base is None and thing.is_leaf else None
            edges = [(".grad", ".grad", gradient)] if gradient is not None and gradient.requires_grad else []
        elif issubclass(kind, (types.ModuleType, type, types.FunctionType)):
            edges = _definitions(thing, layout) if is_users else _closure(thing) if foreign < MAX_FOREIGN else []
            foreign = 0 if is_users else foreign + 1
        elif issubclass(kind, (dict, *_SEQUENCES)):
            edges, scale = _items(thing, kind, self._sources)
            weight *= scale
            keyed = keyed or any(exact is KEY and _has_non_parameter(key) for exact, _, key in edges[-1:])
            if kind is collections.deque and thing.maxlen is not None:
                capacity = thing.maxlen
            edges += _attributes(thing, kind, layout) if is_users else []
        else:
            foreign = 0 if is_users or issubclass(kind, nn.Module) else foreign + 1
            edges = _attributes(thing, kind, layout) if foreign <= MAX_FOREIGN else []
            edges += [(".__class__", ".__class__", kind)] if is_users else []
        return [
            HeapObject(child, path + exact, pattern + general, scope, weight, capacity, foreign, keyed)
            for exact, general, child in edges
        ]


def variable_roots(frame: types.FrameType | None) -> list[HeapObject]:
    """Return the globals and then the locals of the user's frames, from the outermost one in to `frame`.

    If no frame is the user's, the globals of `__main__` are used.
    """
    frames: list[types.FrameType] = []
    unnamed: list[HeapObject] = []
    for each in outward(frame):
        author = authors[each.f_code.co_filename]
        if author is Author.USER:
            frames.insert(0, each)
        elif author is Author.PACKAGE and each.f_code.co_varnames[:1] == ("self",):
            unnamed[:0] = _framework_arguments(each)
    main = sys.modules.get("__main__")
    file = _file_of(main)
    namespaces = {id(vars(main)): (vars(main), Site(file, 1))} if file is not None and not frames else {}
    sites = {each: Site(each.f_code.co_filename, each.f_lineno) for each in frames}
    for each, site in sites.items():
        namespaces.setdefault(id(each.f_globals), (each.f_globals, site))
    scopes = [*namespaces.values(), *((local_variables(each), site) for each, site in sites.items())]
    return [found for names, site in scopes for found in roots_of(names, site)] + unnamed


def _framework_arguments(frame: types.FrameType) -> list[HeapObject]:
    """Return the user's objects in a framework's frame. They may have no name, as in `Trainer().fit(Model())`."""
    kinds = ((thing, type(thing)) for thing in local_variables(frame).values())
    files = ((thing, kind.__name__, AttributeLayout(kind).file) for thing, kind in kinds)
    return [HeapObject(each, name, name, Site(file, 1)) for each, name, file in files if file]


def roots_of(names: dict[str, Any], scope: Site | None) -> list[HeapObject]:
    items = [(name, thing) for name, thing in list(names.items()) if type(name) is str and _may_hold(thing)]
    # IPython keeps each cell's result under an underscore and its number.
    shown = ((name, thing) for name, thing in items if name.strip("_0123456789") and name[:2] != "__")
    return [HeapObject(thing, name, name, scope) for name, thing in shown]


def _has_non_parameter(key: Any) -> bool:
    """Return whether `key` holds a tensor that is not a parameter. Parameters are proper keys, as in an optimizer."""
    return any(not isinstance(tensor, nn.Parameter) for tensor in module_inspection.tensors_of(key))


def _may_hold(thing: Any) -> bool:
    kind = id(type(thing))
    return kind not in _ATOMS and (kind not in _PLAIN or len(thing) > 0)


def _file_of(thing: Any) -> str | None:
    """Return the file that defines this function, module or class, if it is one of the user's."""
    if type(thing) is types.FunctionType:
        return user_file(thing.__code__.co_filename)
    if type(thing) is types.ModuleType:
        return user_file(vars(thing).get("__file__"))
    return AttributeLayout(thing).file if issubclass(type(thing), type) else None


def _definitions(thing: Any, layout: AttributeLayout) -> list[Edge]:
    if type(thing) is types.FunctionType:
        code, defaults = thing.__code__, thing.__defaults__ or ()
        given = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False)
        return _closure(thing) + _dotted([*given, *vars(thing).items()])
    # A module may be of a subclass, such as a lazy importer, that runs code when an attribute is read.
    members = type.__getattribute__(thing, "__dict__") if issubclass(type(thing), type) else layout.members(thing)
    return _dotted(list(members.items()))


def _closure(thing: Any) -> list[Edge]:
    if type(thing) is not types.FunctionType or not thing.__closure__:
        return []
    cells = zip(thing.__code__.co_freevars, thing.__closure__, strict=True)
    return _dotted([(name, content) for name, cell in cells for content in gc.get_referents(cell)])


def _dotted(members: Iterable[tuple[Any, Any]]) -> list[Edge]:
    shown = ((name, thing) for name, thing in members if _may_hold(thing) and type(name) is str and name[:2] != "__")
    return [(*_member(name, index), each) for index, (name, each) in enumerate(shown)]


def _member(name: str, position: int) -> tuple[str, str]:
    """Return the exact and the general path to an attribute. A name that no code could spell was made from data."""
    if name.isidentifier():
        return f".{name}", f".{name}"
    key = int(name) if name.isdecimal() and len(name) < MAX_PATH_LENGTH else name
    return source_files.subscript(key, position, ()), "[*]"


def _items(thing: Any, kind: type, sources: Iterable[str]) -> tuple[list[Edge], float]:
    """Return the items at both ends of a container, and how many items each of them represents.

    Each end is copied in a single call, which another thread cannot interrupt.
    """
    base: Any = dict if issubclass(kind, dict) else next(each for each in _SEQUENCES if issubclass(kind, each))
    count = base.__len__(thing)
    extra = min(max(count - END_ITEMS, 0), END_ITEMS)
    head = list(itertools.islice(dict.items(thing) if base is dict else base.__iter__(thing), END_ITEMS))
    if not extra or base in (set, frozenset):
        tail = []
    elif base is tuple:
        tail = list(tuple.__getitem__(thing, slice(count - extra, None)))
    else:
        tail = list(itertools.islice(reversed(dict.items(thing)) if base is dict else base.__reversed__(thing), extra))
        tail.reverse()
    scale = count / max(len(head) + len(tail), 1)
    placed = itertools.chain(enumerate(head), enumerate(tail, count - len(tail)))
    if base is dict:
        keys = [(KEY, KEY, key) for key, _ in head + tail if id(type(key)) not in _ATOMS]
        held = ((index, key, item) for index, (key, item) in placed if _may_hold(item))
        return [(source_files.subscript(key, index, sources), "[*]", item) for index, key, item in held] + keys, scale
    return [(f"[{index}]", "[*]", item) for index, item in placed if _may_hold(item)], scale


def _attributes(thing: Any, kind: type, layout: AttributeLayout) -> list[Edge]:
    if kind is types.MethodType:
        return [(".__self__", ".__self__", thing.__self__), ("", "", thing.__func__)]
    if kind is types.GeneratorType:
        return [] if thing.gi_running or thing.gi_frame is None else _dotted(local_variables(thing.gi_frame).items())
    if id(kind) in _OPAQUE:
        return [("", "", each) for each in gc.get_referents(thing)[: 2 * END_ITEMS] if not issubclass(type(each), type)]
    members = layout.members(thing)
    if issubclass(kind, nn.Module):
        parts = [part for name in _MODULE_PARTS if issubclass(type(part := members.pop(name, None)), dict)]
        members |= {name: each for part in parts for name, each in list(dict.items(part))}
    return _dotted(members.items())
