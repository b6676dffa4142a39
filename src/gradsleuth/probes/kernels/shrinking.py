"""Shrink a call that is too large to copy, by taking a slice of each tensor and giving it the same layout."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from gradsleuth.probes.kernels import host_tensors
from gradsleuth.probes.kernels.calls import CopiedCall, items_of, map_items
from gradsleuth.probes.kernels.host_tensors import HostTensor
from gradsleuth.probes.kernels.operators import Traits

AXIS_LENGTH = 67  # A long axis is shortened to this, which covers two vector blocks and a tail.
BATCH_SIZE = 2  # A batch is shortened to this many samples.

# Slicing can make an argument invalid and crash a kernel, so only these operators are shrunk.
_ANY_AXIS = re.compile(r"(add|b|badd|baddb)?mm|sum|mean|var|std|amax|amin|linalg_vector_norm|_foreach_norm|.*softmax.*")
_BATCH_AXIS = re.compile(
    r"convolution(_backward)?|native_batch_norm(_backward)?|native_layer_norm(_backward)?|.*pool\dd.*|.*_pad\dd.*|"
    r"upsample_.*\dd|.*attention_for_cpu.*"
)
_PER_SAMPLE = frozenset(
    {"self", "input", "grad_output", "grad_out", "indices", "mean", "rstd", "query", "key", "value", "out", "logsumexp"}
)


def elements(arguments: Mapping[str, Any]) -> int:
    return sum(item.numel() for _, item in items_of(arguments) if isinstance(item, Tensor))


def shrink(
    operator: Any, traits: Traits, arguments: Mapping[str, Any], positional: int, max_elements: int
) -> CopiedCall | None:
    """Return the shrunk call, or None if slicing is unsafe or would leave more than `max_elements` elements."""

    def sliced(name: str, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        if any_axis:
            return item[tuple(slice(length) for _ in item.shape)]
        return item[:BATCH_SIZE] if name in _PER_SAMPLE or (name == "attn_mask" and item.ndim == 4) else item

    any_axis = traits.pointwise or bool(_ANY_AXIS.fullmatch(traits.name))
    if not traits.builtin or not (any_axis or (_BATCH_AXIS.fullmatch(traits.name) and _is_batched(traits, arguments))):
        return None
    for length in (AXIS_LENGTH, AXIS_LENGTH // 4):  # noqa: B007  `sliced` reads it.
        parts = map_items(sliced, arguments)
        if elements(parts) <= max_elements:
            wholes = (item for _, item in items_of(arguments) if isinstance(item, Tensor))
            call = CopiedCall.of(operator, traits, parts, positional)
            return dataclasses.replace(call.varied(lambda part: _with_layout_of(part, next(wholes))), shrunk=True)  # noqa: B023
    return None


def _with_layout_of(part: HostTensor, whole: Tensor) -> HostTensor:
    original = host_tensors.describe(part.original.name, whole)
    return dataclasses.replace(part, strides=whole.stride(), original=original).compacted()


def _is_batched(traits: Traits, arguments: Mapping[str, Any]) -> bool:
    tensors = [item for name, item in arguments.items() if name in _PER_SAMPLE and isinstance(item, Tensor)]
    min_ndim = len(arguments["normalized_shape"]) + 1 if "layer_norm" in traits.name else 2
    return all(tensor.ndim >= min_ndim for tensor in tensors) and len({len(tensor) for tensor in tensors}) == 1
