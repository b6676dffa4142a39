"""What the audit must know about PyTorch's operators that their schemas do not say."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import Any

import torch

# The results of these operators do not depend on the arguments' values alone, or several results are right.
_UNSPECIFIED = re.compile(
    r"empty|resize|^set_|as_strided|_local_scalar_dense|record_stream|pin_memory|is_pinned|_assert|_print|^lift|"
    r"_check_errors|^_?has_|^is_|^sym_|unique|^mode$|unpool|sparse|nested|quantize|_fake_quant|fused_moving_avg|fft|"
    r"^_?linalg_(?!vector_norm|cross)|cholesky|geqrf|ormqr|^lu_|triangular_solve|_amp_update_scale|_use_cudnn|"
    r"_choice$|mkldnn_rnn_layer_backward|_to_dense|_mkldnn|to_mkldnn|^hist|int_mm|pack|_scaled_mm|rrelu_with_noise$|"
    r"_use_miopen|flatten_weight|dropout_state|(cudnn|miopen)_rnn_backward|lstm_mps_backward"
)
_NOT_COMPUTING = re.compile(
    r"_?c10d|_dtensor|symm_mem|fsdp|profiler|(debug|rng)?prim|inductor|streams|quantized|mkl|onednn"
)
_RANDOM_FILLS = frozenset(
    {"normal_", "uniform_", "bernoulli_", "exponential_", "random_", "log_normal_", "cauchy_", "geometric_"}
)
_TAGGED_RANDOM_BUT_CHECKABLE = ("_scaled_dot_product_flash_attention_for_cpu", "mkldnn_rnn_layer")
_LISTWISE = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach_")
_ALSO_POINTWISE = re.compile(
    r"^_foreach_(?!norm|max$|powsum)|^_fused_(adam|sgd|adagrad)|^(copy_|_to_copy|fill_|zero_)$"
)
_PRODUCTS = re.compile(r"mm_?$|mv_?$|dot$|matmul|conv|rnn|lstm|gru|attention|transformer|linear|cdist|euclidean")
_SUMS = re.compile(r"sum|mean|add|put|norm|mm_?$|mv_?$|dot$|embedding|backward|avg_pool|col2im|reduce|loss|conv")
_SELECTORS = re.compile(
    r"^(arg(max|min)|max|min|topk|sort|kthvalue|(nan)?median|cum(max|min))$|max_pool\dd(_with_ind|$)"
)
# Only these operators have several real results. The extra outputs of the others are backend workspaces.
_SEVERAL_RESULTS = re.compile(
    r"backward|^_foreach_|^(var_mean|std_mean|aminmax|frexp)$|^native_(layer|group)_norm$|split"
)
_RUNNING_STATISTICS = re.compile(r"^(native|cudnn|miopen)_batch_norm$")


@dataclass(frozen=True, slots=True)
class Traits:
    """The properties of an operator that decide how its result is checked."""

    name: str
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    results: int | None  # This many of the returned tensors are meaningful. None means all of them.
    builtin: bool = True  # The operator is PyTorch's own, and not an extension.
    pointwise: bool = False
    listwise: bool = False  # The operator does the same to each tensor of its lists, as foreach operators do.
    multiplies: bool = False  # The operator multiplies matrices, so settings such as TF32 lower its precision.
    sums: bool = False
    selects: bool = False  # The operator returns indices into its first argument, and a tie allows several.
    rounds_coordinates: bool = False  # A few coordinates may be rounded to either side of a pixel's edge.
    random_fill: bool = False


@functools.lru_cache(maxsize=4096)
def traits_of(operator: Any) -> Traits | None:
    """Return the operator's traits, or None if it has no result to check."""
    if not isinstance(operator, torch._ops.OpOverload) or operator.is_view or torch.Tag.inplace_view in operator.tags:
        return None
    schema, name = operator._schema, operator._opname
    arguments = tuple(argument.name for argument in schema.arguments)
    written = tuple(a.name for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write)
    random = torch.Tag.nondeterministic_seeded in operator.tags and not name.startswith(_TAGGED_RANDOM_BUT_CHECKABLE)
    if operator.namespace != "aten":
        skipped = random or _NOT_COMPUTING.match(operator.namespace)
        return None if skipped else Traits(f"{operator.namespace}::{name}", arguments, written, None, builtin=False)
    if _UNSPECIFIED.search(name) or name == "_unsafe_view" or (random and name not in _RANDOM_FILLS):
        return None
    selects = bool(_SELECTORS.search(name))
    results = None if selects or _SEVERAL_RESULTS.search(name) else 3 if name == "mkldnn_rnn_layer" else 1
    if any(each.alias_info is not None for each in schema.returns):
        # The operator returns its destinations, which need to be checked only once.
        written, results = written[:results] if "self" not in written else written, 0
    if _RUNNING_STATISTICS.match(name):
        written += ("running_mean", "running_var")
    pointwise = torch.Tag.pointwise in operator.tags or bool(_ALSO_POINTWISE.search(name))
    return Traits(
        name,
        arguments,
        written,
        results,
        pointwise=pointwise,
        listwise=name.startswith(_LISTWISE),
        multiplies=not pointwise and bool(_PRODUCTS.search(name)),
        sums=not pointwise and bool(_SUMS.search(name)),
        selects=selects,
        rounds_coordinates="grid_sampler" in name or "nearest" in name,
        random_fill=random,
    )


def reduced_precision(devices: set[str]) -> float:
    """Return the epsilon of float32 matrix products on these device types if it is coarser than usual, or else 0."""
    if devices - {"cpu", "cuda", "mps"}:
        # Other accelerators have their own settings for reduced precision, so float16's precision is assumed.
        return torch.finfo(torch.float16).eps
    if not hasattr(torch.backends, "fp32_precision"):  # torch 2.8 has only the older, coarser settings.
        cudnn_rounds = devices != {"cpu"} and torch.backends.cudnn.allow_tf32
        epsilons = {"medium": 2.0**-7, "high": 2.0**-10}
        return epsilons.get(torch.get_float32_matmul_precision(), 2.0**-10 if cudnn_rounds else 0.0)
    if devices - {"cpu"}:
        backends: Any = torch.backends.cudnn
        settings = [torch.backends.cuda.matmul, backends.conv, backends.rnn]
    else:
        backends = torch.backends.mkldnn
        settings = [backends.matmul, backends.conv, backends.rnn]
    modes = {setting.fp32_precision for setting in settings}
    return 2.0**-7 if "bf16" in modes else 2.0**-10 if "tf32" in modes else 0.0
