"""Find the modules, tensors and numbers that a running program holds, under the names of its own variables."""

from __future__ import annotations

import argparse
import collections
import itertools
import sys
import types
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import data

from gradsleuth.capture.core import module_inspection
from gradsleuth.capture.core.frames import Author, authors, outward
from gradsleuth.capture.core.object_inspection import AttributeLayout
from gradsleuth.redaction import source_files

MAX_DEPTH = 5  # This reaches `trainer.callbacks[0].average.shadow[name]`.
MAX_OBJECTS = 50_000
MAX_ITEMS = 4096  # A longer container is a dataset or a history. A model has fewer tensors.
MAX_NUMBERS = 32  # A container with more numbers than this is a history too.

_SKIPPED = (str, bytes, type, types.ModuleType, types.FunctionType, types.MethodType, data.Dataset, data.DataLoader)
_OPAQUE = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_FRAMEWORK_COUNTERS = ("global_step", "current_epoch", "num_timesteps")


class NamedValue(NamedTuple):
    key: str
    name: str
    """This is `key` without those keys of dicts that are the user's data."""
    holder: str
    value: Any
    owner: object = None
    """The object that has the variable, or the container that it is in, as an attribute."""
    attribute: str = ""
    is_users: bool = True
    depth: int = 0


@dataclass
class FoundVariables:
    loose: list[NamedValue] = field(default_factory=list)
    """The tensors, arrays, numbers and empty values that no module holds."""
    in_modules: list[NamedValue] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)
    """The name of each module, optimizer, scheduler and scaler, by its `id`."""
    modules: dict[str, nn.Module] = field(default_factory=dict)
    """Every module and submodule, by its key."""


def find(frame: types.FrameType, known: Container[str], trained: Container[int], skipped: int) -> FoundVariables:
    """Walk from the user's frames. Where a module has several names, one that is `known` is preferred.

    `trained` has the `id` of each trained parameter, and `skipped` is that of a container to leave out.
    """
    frames = [each for each in outward(frame) if authors[each.f_code.co_filename] is Author.USER]
    walk = _Walk({each.f_code.co_filename for each in frames}, trained, skipped)
    scopes = [dict(scope) for each in reversed(frames) for scope in (each.f_globals, each.f_locals)]
    pairs = [pair for scope in scopes for pair in scope.items() if not str(pair[0]).startswith("_")]
    # An outer frame's variable keeps its plain name where an inner frame has one of the same name.
    return walk.run([NamedValue(name, name, name, value) for name, value in pairs], known)


class _Walk:
    def __init__(self, files: set[str], trained: Container[int], skipped: int) -> None:
        self._files, self._trained, self._found = files, trained, FoundVariables()
        self._seen: set[int] = {skipped}
        self._layouts: dict[type, AttributeLayout] = {}

    def run(self, roots: list[NamedValue], known: Container[str]) -> FoundVariables:
        named: list[NamedValue] = []
        self._found.loose = list(self._leaves(roots, named))
        inner = {id(part) for each in named for part in each.value.modules() if part is not each.value}
        for module in sorted(named, key=lambda each: (id(each.value) in inner, each.key not in known, each.depth)):
            self._enter(module._replace(holder=module.name), is_trained=True)
        return self._found

    def _leaves(self, roots: list[NamedValue], modules: list[NamedValue]) -> Iterator[NamedValue]:
        """Yield the values, breadth first. Modules are not entered, and are added to `modules`."""
        queue, keys = collections.deque(roots), set()
        while queue and len(self._seen) < MAX_OBJECTS:
            each = queue.popleft()
            kind = type(each.value)
            if issubclass(kind, nn.Module):
                modules.append(each)
            elif issubclass(kind, _OPAQUE):
                self._found.names.setdefault(id(each.value), each.name)
            elif _is_leaf(each.value):
                if each.key not in keys and (each.is_users or issubclass(kind, Tensor)):
                    keys.add(each.key)
                    yield each
            elif each.depth < MAX_DEPTH and id(each.value) not in self._seen and not issubclass(kind, _SKIPPED):
                self._seen.add(id(each.value))
                queue.extend(self._parts(each))

    def _parts(self, whole: NamedValue) -> Iterator[NamedValue]:
        value, depth = whole.value, whole.depth + 1
        if issubclass(type(value), dict | list | tuple | collections.deque):
            items = list(
                itertools.islice(dict.items(value) if isinstance(value, dict) else enumerate(value), MAX_ITEMS)
            )
            is_history = len(items) > MAX_NUMBERS or not isinstance(value, dict)
            for position, (key, item) in enumerate(items if len(items) < MAX_ITEMS else ()):
                if isinstance(key, str | int) and not (is_history and isinstance(item, int | float)):
                    name = whole.name + source_files.subscript(key, position, self._files)
                    yield whole._replace(
                        key=f"{whole.key}[{key!r}]", name=name, holder=whole.name, value=item, depth=depth
                    )
            return
        layout = self._layouts.get(type(value)) or self._layouts.setdefault(type(value), AttributeLayout(type(value)))
        is_users = layout.file is not None or type(value) in _NAMESPACES
        members = layout.members(value)
        if (
            not is_users and hasattr(type(value), "global_step") and "fit_loop" in members
        ):  # Lightning's are properties.
            members |= {name: getattr(value, name) for name in _FRAMEWORK_COUNTERS[:2]}
        for name, member in members.items():
            shown, is_counter = f"{whole.name}.{name}", name in _FRAMEWORK_COUNTERS
            yield NamedValue(f"{whole.key}.{name}", shown, shown, member, value, name, is_users or is_counter, depth)

    def _enter(self, whole: NamedValue, *, is_trained: bool) -> None:
        """A submodule with no trained parameter, such as an average, is the holder of all that is in it."""
        module, found = whole.value, self._found
        if id(module) in found.names:
            return
        found.names[id(module)] = whole.name
        # A wrapper and its module have one key. Only FSDP1's wrapper is needed to call the module.
        if (outer := found.modules.get(whole.key)) is None or module_inspection.unwrapped(outer) is outer:
            found.modules[whole.key] = module
        is_users = AttributeLayout(type(module)).file is not None
        if is_trained and (own := [*map(id, module.parameters())]) and not any(each in self._trained for each in own):
            whole, is_trained = whole._replace(holder=whole.name), False

        def part(name: str, value: object) -> NamedValue:
            key, shown = (module_inspection.join([start, name]) for start in (whole.key, whole.name))
            return NamedValue(key, shown, whole.holder, value, module, name, is_users)

        tensors = itertools.chain(module._parameters.items(), module._buffers.items())
        found.in_modules += [part(name, tensor) for name, tensor in tensors if tensor is not None]
        children = [part(name, child) for name, child in module._modules.items() if child is not None]
        plain = (pair for pair in vars(module).items() if pair[0] not in _MODULE_INTERNALS)
        roots = [part(name, value) for name, value in plain if is_users and not self._is_a_library_object(value)]
        found.in_modules += self._leaves(roots, children)
        for child in children:
            self._enter(child._replace(holder=whole.holder), is_trained=is_trained)

    def _is_a_library_object(self, value: object) -> bool:
        """A module may refer to its trainer or its FSDP state, which are not a part of it."""
        is_plain = _is_leaf(value) or issubclass(type(value), dict | list | tuple | nn.Module)
        return not is_plain and AttributeLayout(type(value)).file is None


def _is_leaf(value: Any) -> bool:
    kind, numpy = type(value), sys.modules.get("numpy")
    if value is None or issubclass(kind, Tensor | int | float) or (kind in (dict, list) and not value):
        return True
    return numpy is not None and issubclass(kind, numpy.ndarray | numpy.number)
