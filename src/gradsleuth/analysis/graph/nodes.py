"""Walk the graph of a taped backward pass."""

from __future__ import annotations

import re

from gradsleuth.facts.subjects import Parameter
from gradsleuth.facts.tape import Node


def kind(node: Node) -> str:
    """Such as "Relu"."""
    return re.sub(r"Backward\d*$", "", node.name)


def shut_edges(node: Node) -> list[int]:
    """The nodes to which it passes nothing on, although a gradient reaches it."""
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
    """These nodes, and those behind their first inputs."""
    found: list[Node] = []
    for _ in range(depth):
        found += [nodes[index] for index in edges]
        edges = [edge for index in edges for edge in nodes[index].edges[:1] if edge is not None]
    return found


def feeds_a_layer(nodes: list[Node], node: Node) -> bool:
    """Whether a matrix product or a convolution lies between this node and the loss."""
    ahead = {id(node)}
    for other in sorted(nodes, key=lambda each: each.sequence):
        if any(edge is not None and id(nodes[edge]) in ahead for edge in other.edges):
            if kind(other) in ("Addmm", "Mm", "Convolution"):
                return True
            ahead.add(id(other))
    return False
