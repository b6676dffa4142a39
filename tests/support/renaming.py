"""Rewrite a program so that none of the names which its author chose means anything."""

import ast
import textwrap

import torch
from programs import PRELUDE, WHOLE_PROGRAM

_LAYER = torch.nn.Linear(1, 1)
_PYTORCH_ATTRIBUTES = {*dir(torch.Tensor), *dir(_LAYER), *dir(torch.optim.SGD(_LAYER.parameters())), *dir(list)}


def renamed(code):
    """Return the prelude and `code` with every variable, argument, function, class and attribute of theirs renamed."""
    tree = ast.parse(PRELUDE + textwrap.dedent(code))
    nodes = list(ast.walk(tree))
    methods = {each for node in nodes if isinstance(node, ast.ClassDef) for each in node.body}
    class_attributes = {target for node in methods if isinstance(node, ast.Assign) for target in node.targets}
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    definitions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef) and node not in methods]
    arguments = [node for node in nodes if isinstance(node, ast.arg)]
    names = {node.id for node in stored if isinstance(node, ast.Name) and node not in class_attributes}
    names |= {node.name for node in definitions} | {node.arg for node in arguments}
    keywords = {node.arg for node in nodes if isinstance(node, ast.keyword)} | {"value"}  # PyTorch passes this one.
    names -= {"self"} | (keywords & {node.arg for node in arguments})
    names -= {"device", "rank", "world"}  # The tests give these to an example.
    attributes = {n.attr for n in stored if isinstance(n, ast.Attribute) and ast.unparse(n.value) == "self"}
    attributes -= _PYTORCH_ATTRIBUTES | {node.value for node in nodes if isinstance(node, ast.Constant)}
    new = {name: f"q{number}" for number, name in enumerate(sorted(names | attributes))}
    for node in nodes:
        if isinstance(node, ast.Name) and node.id in names and node not in class_attributes:
            node.id = new[node.id]
        elif isinstance(node, ast.Attribute) and node.attr in attributes:
            node.attr = new[node.attr]
        elif isinstance(node, ast.arg) and node.arg in names:
            node.arg = new[node.arg]
        elif isinstance(node, ast.Global | ast.Nonlocal):
            node.names = [new.get(name, name) for name in node.names]
        elif node in definitions:
            node.name = new[node.name]
    return f"{WHOLE_PROGRAM}{ast.unparse(tree)}\n"
