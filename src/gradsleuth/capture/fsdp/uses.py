"""Find the layers whose parameters are used although the layer is not called, by reading the code of its parents.

FSDP gathers a unit's parameters when the unit is called, so such a layer cannot be a unit.
"""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType

from torch import nn

from gradsleuth.capture.core import module_inspection
from gradsleuth.facts import syntax

_ENTRY_METHODS = ("forward", "training_step", "validation_step")
_IGNORED_METHODS = ("merge", "unmerge")  # PEFT's `forward` calls these only while its adapters are switched off.
_METADATA = ("dtype", "device", "requires_grad", "is_cuda")
_SUBSCRIPT = "[]"
_FAST_PATH = (
    "nn.TransformerEncoderLayer's fast path reads its layers' weights without calling them; "
    "call torch.backends.mha.set_fastpath_enabled(False) before evaluating"
)


@dataclass(frozen=True)
class _AttributeUse:
    """A chain of attributes and subscripts on `self`, such as `self.blocks[i].norm.weight`."""

    steps: tuple[str, ...]
    called: bool
    iterated: bool


def caution(module: nn.Module) -> str:
    fast = isinstance(module, nn.TransformerEncoderLayer) and getattr(module.self_attn, "batch_first", False)
    return _FAST_PATH if fast else ""


def bypassed(parent: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Yield each layer below `parent` that its code uses without calling it, with a phrase that says how."""
    cls = type(parent)
    if not parent._modules or cls.forward is nn.TransformerEncoderLayer.forward:
        return
    for use in _uses(cls):
        for uncalled, last in _resolve(parent, use, 0):
            how = f"{cls.__name__} uses self.{'.'.join(use.steps[: last + 1]).replace('.[]', '[...]')}"
            yield from ((module, f"{how} without calling it") for module in uncalled)


def _resolve(module: nn.Module, use: _AttributeUse, index: int) -> Iterator[tuple[list[nn.Module], int]]:
    """Yield the layers that `use` passes through uncalled, and the index of the step that takes something from them."""
    step, rest = use.steps[index], use.steps[index + 1 :]
    children = module._modules.values() if step == _SUBSCRIPT else [module._modules.get(step)]
    for child in children:
        if child is None:
            continue
        child = module_inspection.unwrapped(child)
        if rest and rest != ("forward",):
            yield from (([child, *uncalled], last) for uncalled, last in _resolve(child, use, index + 1))
        elif use.called or use.iterated:
            yield [child] if use.iterated else [], index
    if module._parameters.get(step) is not None:
        if not rest or rest[0] not in _METADATA:
            yield [], index
    elif use.called and not rest and not hasattr(nn.Module, step):
        method = inspect.getattr_static(type(module), step, None)
        if isinstance(method, FunctionType) and _touches_parameters(module, step):
            yield [], index


def _touches_parameters(module: nn.Module, method: str) -> bool:
    firsts = {use.steps[0] for use in _uses(type(module), (method,))}
    return not firsts.isdisjoint((*module._parameters, *module._modules.keys(), _SUBSCRIPT))


def _uses(cls: type, entries: tuple[str, ...] = _ENTRY_METHODS) -> list[_AttributeUse]:
    """Return the uses in the methods named `entries`, and in the methods that they override or call."""
    found: list[_AttributeUse] = []
    names = list(entries)
    for name in names:
        for owner in cls.__mro__:
            method = vars(owner).get(name) if owner is not nn.Module else None
            if isinstance(method, FunctionType):
                uses, calls_super = _parse_uses(getattr(inspect.unwrap(method), "__code__", method.__code__))
                found += uses
                called = dict.fromkeys(use.steps[0] for use in uses if use.called)
                names += [each for each in called if each not in (*names, *_IGNORED_METHODS)]
                if not calls_super:
                    break
    return found


@functools.lru_cache(maxsize=256)
def _parse_uses(code: CodeType) -> tuple[tuple[_AttributeUse, ...], bool]:
    """Return what a method does with `self`, and whether it calls `super()`."""
    try:
        nodes = list(ast.walk(syntax.parse(textwrap.dedent(inspect.getsource(code)))))
    except (OSError, SyntaxError):  # The code was typed at a prompt, or generated.
        return (), False
    parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
    uses = []
    for node in nodes:
        if isinstance(node, ast.Name) and node.id in code.co_varnames[:1]:
            steps, outer, sliced = [], parents[node], False
            while isinstance(outer, ast.Attribute | ast.Subscript) and outer.value is node:
                sliced = isinstance(outer, ast.Subscript) and isinstance(outer.slice, ast.Slice)
                steps += [] if sliced else [outer.attr if isinstance(outer, ast.Attribute) else _SUBSCRIPT]
                node, outer = outer, parents[outer]
            function = outer.func if isinstance(outer, ast.Call) else None
            looped = sliced or (isinstance(outer, ast.For | ast.comprehension) and outer.iter is node)
            looped |= isinstance(function, ast.Name) and function.id in ("enumerate", "zip", "reversed", "list")
            if steps and not (isinstance(function, ast.Name) and function.id == "isinstance"):
                uses.append(_AttributeUse(tuple(steps), function is node, looped))
    return tuple(uses), "super" in code.co_names
