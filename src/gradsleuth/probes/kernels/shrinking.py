"""Cut a call that is too large to copy down to a corner with the same layouts."""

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

SIDE = 67  # Left of a long axis: two vector blocks and a tail.
SAMPLES = 2  # Left of a batch.

# An argument that a cut would make invalid may crash a kernel, so only these are cut.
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


def corner(
    operator: Any, traits: Traits, arguments: Mapping[str, Any], positional: int, most: int
) -> CopiedCall | None:
    """None if it cannot be cut safely, or would still have more than `most` elements."""

    def cut(name: str, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        if any_axis:
            return item[tuple(slice(side) for _ in item.shape)]
        return item[:SAMPLES] if name in _PER_SAMPLE or (name == "attn_mask" and item.ndim == 4) else item

    any_axis = traits.pointwise or bool(_ANY_AXIS.fullmatch(traits.name))
    if not traits.ours or not (any_axis or (_BATCH_AXIS.fullmatch(traits.name) and _is_batched(traits, arguments))):
        return None
    for side in (SIDE, SIDE // 4):  # noqa: B007  `cut` reads it.
        parts = map_items(cut, arguments)
        if elements(parts) <= most:
            wholes = (item for _, item in items_of(arguments) if isinstance(item, Tensor))
            call = CopiedCall.of(operator, traits, parts, positional)
            return dataclasses.replace(call.varied(lambda part: _like(part, next(wholes))), shrunk=True)  # noqa: B023
    return None


def _like(part: HostTensor, whole: Tensor) -> HostTensor:
    original = host_tensors.describe(part.original.name, whole)
    return dataclasses.replace(part, strides=whole.stride(), original=original).compacted()


def _is_batched(traits: Traits, arguments: Mapping[str, Any]) -> bool:
    tensors = [item for name, item in arguments.items() if name in _PER_SAMPLE and isinstance(item, Tensor)]
    least = len(arguments["normalized_shape"]) + 1 if "layer_norm" in traits.name else 2
    return all(tensor.ndim >= least for tensor in tensors) and len({len(tensor) for tensor in tensors}) == 1
