"""Follow the results of layers through the operators after them, to tell the loss's tensors from the model's.

The loss is all that lies between the last product with weights and a scalar, wherever and however it is written.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from gradsleuth.capture.tape.recorder import short_name
from gradsleuth.facts.blocks import Block, LayerOutput, ModuleCall

Sources = tuple[LayerOutput, ...]


def sources_of(inputs: Sequence[Block]) -> Sources:
    """Return the layers' results that an operator depends on, without those that are known to be hidden."""
    return tuple({each: None for block in inputs for each in block.sources if not each.is_hidden})


def pass_on(sources: Sources, block: Block, result: Tensor, *, builds_graph: bool) -> None:
    """Give a result its sources. A scalar keeps none, since a loss may add up any number of terms."""
    if result.numel() > 1:
        block.sources = sources
    elif builds_graph:
        for source in sources:
            source.is_scored = True


def note_product(
    tensors: Sequence[Tensor], are_weights: Sequence[bool], sources: Sources, call: ModuleCall | None
) -> Callable[[Tensor], LayerOutput] | None:
    """If a product is one of weights and data, mark its sources as hidden, and return what describes its result."""
    weights = [tensor for tensor, is_weight in zip(tensors, are_weights, strict=True) if is_weight]
    data = [tensor for tensor, is_weight in zip(tensors, are_weights, strict=True) if not is_weight]
    if not weights or not data:
        return None
    for source in sources:
        source.is_hidden = True
    weight_bytes = sum(weight.numel() * weight.element_size() for weight in weights if weight.requires_grad)
    elements = max(tensor.numel() for tensor in data)

    def describe(result: Tensor) -> LayerOutput:
        widens = result.numel() > elements
        return LayerOutput(tuple(result.shape), short_name(result.dtype), call, weight_bytes, widens)

    return describe
