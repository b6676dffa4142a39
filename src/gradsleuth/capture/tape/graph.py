"""Walk the graph of one backward pass, and watch the gradients go through it."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsleuth.capture.core import values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.readings import Backlog, Readout
from gradsleuth.capture.model.registry import ParameterRegistry, TrackedParameter
from gradsleuth.capture.tape import device_names, exactness, replicas
from gradsleuth.capture.tape.recorder import Recorder
from gradsleuth.facts.measurements import ParameterUse
from gradsleuth.facts.tape import CustomBackward, CustomCall, Node, Operator

Gradients = tuple[Tensor | None, ...]

# PyTorch recursively frees the nodes that Python has seen, at about 250 bytes each. An 8 MB stack holds some 35,000.
MAX_DEPTH = 6_000
MAX_NODES = 100_000

_UNFLATTENING = ("ViewBackward0", "AsStridedBackward0")


class Edge(NamedTuple):
    """A root for `walk` that is a bare node."""

    node: Any


class Nodes(list[Any]):
    complete = True
    """This is False if the graph exceeds MAX_DEPTH or MAX_NODES. The list then holds only its latest nodes."""


def walk(roots: Iterable[Any], most: int = sys.maxsize) -> Nodes:
    """Return each node behind these tensors or gradient edges once. The walk may stop after `most` nodes."""
    heads = list(dict.fromkeys(node for node in map(_node_of, roots) if node is not None))
    found = _by_breadth(heads, min(most, MAX_DEPTH))
    if len(found) < MAX_DEPTH or most <= MAX_DEPTH:
        return found
    found = _latest_first(heads)
    return _by_breadth(heads, most) if found.complete else found


def _by_breadth(heads: list[Any], most: int) -> Nodes:
    found, seen = Nodes(heads), set(heads)
    for node in found:
        if len(found) >= most:
            break
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                found.append(parent)
    return found


def _latest_first(heads: list[Any]) -> Nodes:
    """Return the nodes, latest first. A node then follows all that use it, so its greatest depth is known."""
    depths, order, found = dict.fromkeys(heads, 0), itertools.count(), Nodes()
    queue = sorted((-node._sequence_nr(), next(order), node) for node in heads)
    while queue and found.complete:
        node = heapq.heappop(queue)[2]
        found.append(node)
        found.complete = depths[node] < MAX_DEPTH and len(found) < MAX_NODES
        for parent, _ in node.next_functions:
            if parent is not None:
                if parent not in depths:
                    heapq.heappush(queue, (-parent._sequence_nr(), next(order), parent))
                depths[parent] = max(depths.get(parent, 0), depths[node] + 1)
    return found


def may_hook() -> bool:
    """Return False under compiled autograd, which would trace gradsleuth's hooks into the user's backward."""
    return not getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False)


def edge_of(tensor: Tensor) -> tuple[Any, int] | None:
    """Return a tensor's edge, as it appears in the `next_functions` of the nodes that use the tensor."""
    node = _node_of(tensor) if tensor.requires_grad else None
    return None if node is None else (node, tensor.output_nr)


def _node_of(root: Any) -> Any:
    if not isinstance(root, Tensor):
        return root.node
    if type(root) is Tensor and root.grad_fn is not None:
        return root.grad_fn
    if not root.requires_grad or (root.is_leaf and torch.is_inference_mode_enabled()):
        return None  # A leaf's node cannot be asked for in inference mode.
    return torch.autograd.graph.get_gradient_edge(root).node


def leaf_of(node: Any) -> Tensor | None:
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


class Graph:
    """The hooks on the nodes of one outermost backward pass and of those nested in it. `release` removes them."""

    def __init__(
        self,
        registry: ParameterRegistry,
        boundary: ErrorBoundary,
        recorder: Recorder | None,
        earlier: dict[int, Operator],
    ):
        self.reached: dict[TrackedParameter, ParameterUse] = {}
        self.written: set[TrackedParameter] = set()
        self.unused: set[TrackedParameter] = set()
        """The parameters that no replica of `nn.DataParallel` has used. They get zeros in place of no gradient."""
        self.sequences: set[int] = set()
        self.has_user_hooks = False
        """Whether the user has hooks that see the gradients of this backward pass."""
        self.complete = True
        self.nodes: list[Node] = []
        self.custom_backwards: list[CustomBackward] = []
        self._registry, self._boundary, self._recorder, self._earlier = registry, boundary, recorder, earlier
        self._handles: list[Any] = []
        self._leaves: dict[Any, TrackedParameter] = {}
        self.hooked = may_hook()

    def add(self, roots: Iterable[Any]) -> None:
        nodes = walk(roots)
        self.complete &= nodes.complete
        for node in nodes:
            tracked = None if node in self._leaves else self._parameter_at(node)
            if tracked is not None:
                self._leaves[node] = tracked
                self.reached.setdefault(tracked, ParameterUse(sys.maxsize, -1, ""))
                self._hook(node.register_prehook, self._on_accumulate, tracked)
        for node in nodes:
            if leaf_of(node) is None:
                self._note_uses(node)
        if any(map(replicas.is_broadcast, nodes)):
            used = {self._leaves.get(parent) for node in nodes for parent in replicas.parents(node)}
            self.unused |= {self._leaves[node] for node in nodes if node in self._leaves} - used
            self.reached = {tracked: use for tracked, use in self.reached.items() if tracked not in self.unused}
        if self._recorder is not None and self.complete:
            self._describe(nodes, self._recorder)

    def protect(self, nodes: Iterable[Any]) -> None:
        """Suspend the interceptor in each node whose result it would change."""
        for node in nodes:
            if self.hooked and type(node).__name__.startswith(exactness.SENSITIVE_NODES):
                hook = functools.partial(self._boundary.sibling(exactness.PART).run, exactness.suspend_for_node)
                self._handles.append(node.register_prehook(hook))

    def release(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles.clear()
        self._leaves.clear()

    def _parameter_at(self, node: Any) -> TrackedParameter | None:
        """Return the parameter of a leaf node, or of FSDP1's view of one slice of a flat parameter."""
        leaf = leaf_of(node)
        if leaf is not None:
            known = self._registry.find(leaf)
            tracked_by_members = known is not None and known.members and not known.parameter.parts
            return None if tracked_by_members else self._registry.activate(leaf)
        if type(node).__name__ not in _UNFLATTENING:
            return None
        split, position = node.next_functions[0]
        flat = leaf_of(split.next_functions[0][0]) if type(split).__name__ == "SplitWithSizesBackward0" else None
        unit = None if flat is None else self._registry.find(flat)
        member = unit.members[position] if unit is not None and position < len(unit.members) else None
        tensor = None if member is None else member.get()
        if tensor is None:
            return member
        return self._registry.activate(tensor) if tensor.requires_grad else None

    def _hook(self, register: Callable[[Any], Any], function: Callable[..., None], *args: Any) -> None:
        if self.hooked:
            self._handles.append(register(functools.partial(self._boundary.run, function, *args)))

    def _note_uses(self, node: Any) -> None:
        sequence = node._sequence_nr()
        self.sequences.add(replicas.number_of(node))
        self.has_user_hooks |= type(node).__name__ == "BackwardHookFunctionBackward"
        for position, (parent, _) in enumerate(node.next_functions):
            tracked = self._leaves.get(parent)
            if tracked is None:
                continue
            use = self.reached.setdefault(tracked, ParameterUse(sys.maxsize, -1, ""))
            use.first = min(use.first, sequence)
            if sequence > use.last:
                use.last, use.node = sequence, type(node).__name__
            # The user's hooks may mask the gradient before it is stored.
            if not tracked.parameter.sharded and parent.variable._backward_hooks:
                self.has_user_hooks = True
                self._hook(node.register_hook, self._on_gradient_computed, tracked, position)

    def _on_accumulate(self, tracked: TrackedParameter, gradients: Gradients) -> None:
        if gradients[0] is not None and tracked not in self.unused:
            self.written.add(tracked)

    def _on_gradient_computed(
        self, tracked: TrackedParameter, position: int, outgoing: Gradients, _: Gradients
    ) -> None:
        if (gradient := outgoing[position]) is not None:
            with values.unobserved():
                self._registry.backlog.add(values.read_sample(gradient), tracked.mask.note_computed)

    def _describe(self, nodes: list[Any], recorder: Recorder) -> None:
        self.protect(nodes)
        index = {node: len(self.nodes) + position for position, node in enumerate(nodes)}
        for node in nodes:
            fact = Node(device_names.of_node(node), replicas.number_of(node))
            self.nodes.append(fact)
            if node in self._leaves:
                fact.parameter = self._leaves[node].parameter
            if leaf_of(node) is not None:
                continue
            fact.edges = [index.get(parent) for parent in replicas.parents(node)]
            creator = recorder.creators.get(fact.sequence) or self._earlier.get(fact.sequence)
            if creator is not None:
                fact.site, fact.module = creator.site, creator.module
                if creator.call is not None and fact.name == f"{creator.call.name}Backward":
                    fact.call, fact.site = creator.call, creator.call.site
            self._hook(node.register_hook, self._on_node_done, recorder.backlog, fact)
            if fact.call is not None and fact.call.backward_at is not None and not replicas.is_of_other_replica(node):
                entered: list[CustomBackward] = []
                self._hook(node.register_prehook, self._on_custom_enter, recorder, fact.call, entered)
                self._hook(node.register_hook, self._on_custom_exit, recorder, entered)

    def _on_node_done(self, backlog: Backlog, fact: Node, outgoing: Gradients, incoming: Gradients) -> None:
        with values.unobserved():
            present = [gradient for gradient in (*incoming, *outgoing) if gradient is not None]
            given = [gradient is not None for gradient in outgoing]
            backlog.add(values.read_norms(present), functools.partial(_note_norms, fact, given))
            if incoming and incoming[0] is not None and not incoming[0].is_nested:
                fact.incoming_shape = tuple(incoming[0].shape)

    def _on_custom_enter(
        self, recorder: Recorder, call: CustomCall, entered: list[CustomBackward], incoming: Gradients
    ) -> None:
        with values.unobserved():
            present = [gradient for gradient in incoming if gradient is not None]
            ones = [(part == 1).all() for part in map(values.readable, present) if part is not None]
            start, given = len(recorder.operators), [recorder.describe(gradient) for gradient in present]
            entered[:] = [CustomBackward(call, range(start, start), given, [], False)]
            recorder.backlog.add(
                Readout(lambda *found: all(found), *ones), functools.partial(setattr, entered[0], "incoming_all_ones")
            )
        if (recording := recorder.custom.recordings.get(call)) is not None:
            recorder.custom.enter_backward(recording, incoming)

    def _on_custom_exit(
        self, recorder: Recorder, entered: list[CustomBackward], outgoing: Gradients, _: Gradients
    ) -> None:
        backward = entered.pop()
        backward.operators = range(backward.operators.start, len(recorder.operators))
        with values.unobserved():
            backward.returned = [recorder.describe(gradient) for gradient in outgoing if gradient is not None]
        self.custom_backwards.append(backward)
        if (recording := recorder.custom.recordings.get(backward.call)) is not None:
            recorder.custom.leave_backward(recording, outgoing)


def _note_norms(fact: Node, given: list[bool], found: list[float | None]) -> None:
    """`found` has the norms of the incoming gradients, and then of those outgoing ones that are `given`."""
    norms = [math.nan if norm is None else norm for norm in found]
    outgoing = iter(norms[(incoming := len(norms) - sum(given)) :])
    fact.incoming, fact.outgoing = math.hypot(*norms[:incoming]), [next(outgoing) if each else 0.0 for each in given]
