"""Keep an operator that we run from failing an assert on an accelerator.

Where the CPU raises an error at a bad index or a probability above 1, CUDA asserts inside the kernel, and the program
cannot use the device again. So an operator runs there only if it takes any values, or its indices have been forced into
range, or the CPU has accepted the same arguments. That holds for unaltered inputs too, since a kernel that we did not
see may have written the real ones.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import timer
from gradsleuth.capture.tape.recorder import tensors_in

MAX_HOST_BYTES = 256 << 20  # A call is tried on the CPU only if its tensors take less than this, or about a second.

_TAKES_ANY_VALUES = re.compile(
    "(?:"
    + "|".join(
        (
            r"_foreach_\w+|_fused_(adamw?|sgd|adagrad)|_amp_foreach_\w+",
            r"_?(to_)?copy|to|type_as|contiguous|_unsafe_view|fill|zero|\w+_like|new_\w+|_local_scalar_dense|equal",
            r"cat|stack|unsafe_(split|split_with_sizes|chunk)|repeat|flip|roll|tri[lu]|diag_embed|im2col|col2im",
            r"(select|slice|diagonal)(_scatter)?|unfold|pixel_(un)?shuffle|where|masked_fill|nonzero|masked_select",
            r"(add|b|baddb|addb)?mm|(add)?mv|v?dot|matmul|linear|einsum|_trilinear|_cdist_forward|_euclidean_dist",
            r"(nan)?sum|mean|prod|a?(min|max)|aminmax|arg(min|max)|any|all|(var|std)(_mean)?|logsumexp|count_nonzero",
            r"cum(sum|prod)|(linalg_vector_)?norm|sort|argsort|topk|floor_divide",
            r"_?(log_|safe_)?softmax(_backward_data)?|gelu|glu|_?prelu(_kernel)?|hardswish|log_sigmoid(_forward)?",
            r"(mse|smooth_l1|huber)_loss|binary_cross_entropy_with_logits|(native_)?dropout",
            r"uniform|exponential|random|log_normal|cauchy|geometric",
            r"(native_|cudnn_|miopen_|_fused_)?(batch|layer|group|instance|rms)_norm|_weight_norm_interface",
            r"_native_batch_norm_legit(_no_training)?|_batch_norm_(with|no)_update",
            r"(cudnn_|miopen_|_mps_)?_?convolution(_transpose)?|conv(_transpose)?\dd",
            r"_?(adaptive_)?avg_pool\dd|_?upsample_\w+\dd(_aa)?|pad|constant_pad_nd|(reflection|replication)_pad\dd",
            r"_?scaled_dot_product_(\w+_)?attention(_math_for_mps)?|_native_multi_head_attention",
            r"_transformer_encoder_layer_fwd|_cudnn_rnn|miopen_rnn|_lstm_mps|_thnn_fused_(lstm|gru)_cell",
        )
    )
    # The backward pass of max pooling takes indices.
    + r")(_backward)?|(adaptive_)?max_pool\dd(_with_indices)?"
)
_ALONG_AN_AXIS = re.compile(r"gather|scatter(_add|_reduce)?|index_(select|add|copy|fill|reduce)")
_BY_POSITION = re.compile(r"_?(unsafe_)?index(_put(_impl)?)?")
_DISTRIBUTIONS = ("normal", "bernoulli")  # These assert only where their parameters are tensors.


class UnsafeCall(RuntimeError):
    """The call is not known to be free of asserts."""


@functools.cache
def takes_any_values(operator: Any) -> bool:
    """Return whether the operator is known to have no assert that depends on the values in its tensors."""
    if getattr(operator, "namespace", "") != "aten":
        return False
    name = operator._opname.removesuffix("_")
    if name in _DISTRIBUTIONS:
        return any(each.name in ("p", "std") and str(each.type) == "float" for each in operator._schema.arguments)
    is_elementwise = operator.is_view or not {torch.Tag.pointwise, torch.Tag.inplace_view}.isdisjoint(operator.tags)
    return is_elementwise or _TAKES_ANY_VALUES.fullmatch(name) is not None


def made_safe(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], list[Tensor]]:
    """Return arguments on which the operator cannot assert, and flags that are true if an index had to be changed.

    This waits for the device only to try an uncommon operator on the CPU, and then raises whatever the CPU does.
    """
    args, flags = list(args), []
    if takes_any_values(operator):
        return args, []
    tensors = list(tensors_in((*args, *kwargs.values())))
    if all(tensor.is_cpu for tensor in tensors):
        return args, []

    def clamped(index: Tensor, start: int, stop: int, exempt: int | None = None) -> Tensor:
        if stop <= start and index.numel():
            raise IndexError("an index into an empty tensor")
        safe = index.clamp(start, stop - 1)
        safe = safe if exempt is None else safe.where(index != exempt, index)
        flags.append((safe != index).any())
        return safe

    name = operator._opname.removesuffix("_") if operator.namespace == "aten" else ""
    if name == "embedding":
        args[1] = clamped(args[1], 0, len(args[0]))
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        args[1] = clamped(args[1], 0, args[0].shape[min(args[0].ndim - 1, 1)], exempt=args[4])
    elif _ALONG_AN_AXIS.fullmatch(name) and args[0].ndim:
        args[2] = clamped(args[2], 0, args[0].shape[args[1]])
    elif _BY_POSITION.fullmatch(name):
        sizes = _indexed_sizes(args[0], args[1])
        args[1] = [index if size is None else clamped(index, -size, size) for index, size in sizes]
    else:
        _try_on_host(operator, args, kwargs, sum(tensor.nbytes for tensor in tensors))
    return args, flags


def require_safe(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise an error, as the CPU would, if the operator might assert on these arguments."""
    if flags := made_safe(operator, args, kwargs)[1]:
        with timer.waiting():
            is_out_of_range = any(flags)
        if is_out_of_range:
            raise IndexError("an index is out of range")


def run_if_safe(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    require_safe(operator, args, kwargs)
    return operator(*args, **kwargs)


def failure(devices: Iterable[torch.device]) -> str:
    """Wait for these devices, and return the error of one on which a kernel has failed, or else ""."""
    try:
        with timer.waiting():
            for device in devices:
                torch.zeros(1, device=device).cpu()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return ""


def _indexed_sizes(tensor: Tensor, indices: Sequence[Any]) -> Iterator[tuple[Any, int | None]]:
    """Yield each index with the length of its axis. A mask has none, because its shape is checked on the host."""
    axis = 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        yield index, None if index is None or is_mask else tensor.shape[axis]
        axis += index.ndim if is_mask else 1


def _try_on_host(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], size: int) -> None:
    def on_host(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [on_host(each) for each in item]
        if isinstance(item, torch.Generator):
            return torch.Generator()
        if isinstance(item, torch.device):
            return torch.device("cpu")
        return item.detach().to("cpu", copy=True) if isinstance(item, Tensor) else item

    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    takes_generator = any(each.name == "generator" and each.kwarg_only for each in operator._schema.arguments)
    if operator.namespace != "aten" or size > MAX_HOST_BYTES or (is_random and not takes_generator):
        raise UnsafeCall(f"{operator._opname} might fail an assert on the device, which would end the program")
    with timer.waiting():
        args, kwargs = on_host(args), {name: on_host(item) for name, item in kwargs.items()}
    operator(*args, **kwargs | ({"generator": torch.Generator()} if is_random else {}))
