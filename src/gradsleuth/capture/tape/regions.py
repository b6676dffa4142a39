"""Observe each graph that Dynamo passes to a compiler, and each call of the compiled result."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from gradsleuth.capture.core import internals
from gradsleuth.capture.core.frames import Author, authors, hide_our_frames
from gradsleuth.capture.core.patches import Enter, Patches, disguise, observed
from gradsleuth.facts.subjects import Site

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_PURE = ("torch", "_operator", "operator", "math", "builtins")
_STATEFUL = re.compile(r"distributed|c10d|cuda|stream|profiler|_dynamo|_functorch|seed|hook|backward|call_module")


@dataclass(frozen=True, eq=False)
class Region:
    """One graph that `torch.compile` has compiled."""

    backend: str
    module: fx.GraphModule
    graph: fx.Graph
    """A copy of the graph from before the compiler changed it."""
    size: int
    """The bytes of all the graph's tensors."""
    epsilon: float
    """The epsilon of the coarsest dtype among the graph's tensors."""
    foreign_call: str
    """The name of a call in the graph that runs code from outside PyTorch, if there is one."""
    stateful_call: str
    """The name of a call in the graph that has side effects, if there is one."""

    def run_eagerly(self, inputs: list[Any]) -> list[Any]:
        return list(fx.Interpreter(self.module, graph=self.graph).run(*inputs))

    def site_of_output(self, position: int) -> Site | None:
        output: Any = next(node for node in self.graph.nodes if node.op == "output")
        return _site(output.args[0][position])

    def input(self, position: int) -> tuple[str, Site | None]:
        """Return an input's name in the user's terms, and the line that first uses it."""
        node = [node for node in self.graph.nodes if node.op == "placeholder"][position]
        name = re.sub(r"^[lg]_|_$", "", re.sub(r"_(modules|parameters|buffers)_", ".", node.name))
        return name, _site(next(iter(node.users), None))

    @property
    def site(self) -> Site | None:
        return next(filter(None, map(_site, self.graph.nodes)), None)


def install(patches: Patches, observer: Callable[[Region], Enter]) -> None:
    def patch(dynamo: Any) -> None:
        if not internals.is_available("compiled regions", patches.boundary):
            return
        owner = dynamo.output_graph.OutputGraph
        original = owner.call_user_compiler

        def call_user_compiler(output: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
            region = patches.boundary.run(_describe, output, module)
            try:
                compiled = original(output, module, *args, **kwargs)
            except BaseException as error:
                hide_our_frames(error)
                raise
            # Dynamo looks into a bare graph module, and into a callable's attributes, which a partial hides.
            if region is None or isinstance(getattr(compiled, "__self__", compiled), fx.GraphModule):
                return compiled
            return observed(functools.partial(compiled), observer(region), patches.boundary)

        disguise(call_user_compiler)
        patches.replace(owner, "call_user_compiler", call_user_compiler)

    patches.once_imported("torch._dynamo", patch)


def _describe(output: Any, module: fx.GraphModule) -> Region | None:
    if output.export or getattr(output, "package", None) is not None or module.meta.get("locals_to_steal"):
        return None
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    examples = [each for node in graph.nodes if isinstance(each := node.meta.get("example_value"), Tensor)]
    size = sum(_bytes(each) for each in examples if not each.is_nested)
    epsilon = max((torch.finfo(each.dtype).eps for each in examples if each.is_floating_point()), default=0.0)
    for node in graph.nodes:
        node.meta = {"stack_trace": node.stack_trace}  # The other metadata would keep fake tensors alive.
    names = [_name(node) for node in graph.nodes if node.op.startswith("call_")]
    is_foreign = re.compile(r"torch\._?ops\.(?!aten)|higher_order").search
    foreign = (name for name in names if name.partition(".")[0] not in _PURE or is_foreign(name))
    stateful = (name for name in names if _STATEFUL.search(name) and name.partition(".")[0] in _PURE)
    compiler = output.compiler_fn
    backend = getattr(compiler, "compiler_name", None) or getattr(compiler, "__name__", type(compiler).__name__)
    return Region(str(backend), module, graph, size, epsilon, next(foreign, ""), next(stateful, ""))


def _name(node: fx.Node) -> str:
    if node.op != "call_function":
        return f"torch.{node.op}.{node.target}"
    return f"{getattr(node.target, '__module__', None) or 'torch'}.{getattr(node.target, '__name__', node.target)}"


def _bytes(value: Tensor) -> int:
    """Return a tensor's size from its hints. Evaluating a symbolic size would add a guard to the user's graph."""
    sizes: list[Any] = [(size.node.hint or 1) if isinstance(size, torch.SymInt) else size for size in value.shape]
    return int(math.prod(sizes)) * value.element_size()


def _site(node: object) -> Site | None:
    frames = _FRAME.findall(node.stack_trace or "") if isinstance(node, fx.Node) else []
    return next((Site(file, int(line)) for file, line in frames[::-1] if authors[file] is Author.USER), None)
