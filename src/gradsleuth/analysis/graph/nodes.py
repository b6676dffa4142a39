"""Walk the autograd graph that a tape recorded."""

import re

from gradsleuth.facts.subjects import Parameter
from gradsleuth.facts.tape import Node

LAYER_KINDS = ("Addmm", "Mm", "Linear", "Convolution")
COMPILED = "CompiledFunction"  # The kind of the one node that stands for a whole graph of `torch.compile`.


def kind(node: Node) -> str:
    """Return the name of a node's operation, such as "Relu" for `ReluBackward0`."""
    return re.sub(r"Backward\d*$", "", node.name)


def blocked_edges(node: Node) -> list[int]:
    """Return the nodes to which this node passes a gradient of zero, although it receives a non-zero one."""
    if not (node.incoming or 0) > 0:
        return []
    return [edge for edge, norm in zip(node.edges, node.outgoing, strict=False) if edge is not None and norm == 0]


def parameters_behind(nodes: list[Node], edges: list[int]) -> list[Parameter]:
    found, seen = list(edges), set(edges)
    for index in found:
        parents = {edge for edge in nodes[index].edges if edge is not None} - seen
        seen |= parents
        found += parents
    return [parameter for index in found if (parameter := nodes[index].parameter) is not None]


def nearest(nodes: list[Node], edges: list[int], depth: int) -> list[Node]:
    """Return the nodes that these edges lead to, and then the nodes of their first inputs, `depth` levels in all."""
    found: list[Node] = []
    for _ in range(depth):
        found += [nodes[index] for index in edges]
        edges = [edge for index in edges for edge in nodes[index].edges[:1] if edge is not None]
    return found


def feeds_a_layer(nodes: list[Node], node: Node) -> bool:
    """Return whether a matrix product or a convolution lies between this node and the loss."""
    ahead = {id(node)}
    for other in sorted(nodes, key=lambda each: each.sequence):
        if any(edge is not None and id(nodes[edge]) in ahead for edge in other.edges):
            if kind(other) in LAYER_KINDS:
                return True
            ahead.add(id(other))
    return False
