"""Independent ways to compute an operator's result, which expose a kernel that is wrong in every layout and dtype.

Each formula takes the operator and then its arguments, and raises NotImplementedError for a form that it does not
cover. Reproducers quote the formulas' source, so a formula may use only torch, other formulas and the standard modules
that `reproducers._script` imports.
"""

from __future__ import annotations

import functools
import re
import sys
from typing import Any

import torch

from gradsleuth.probes.kernels.calls import Formula
from gradsleuth.probes.kernels.formulas import arithmetic, borrowed, indexing, layers, optimizers, windows

PYTORCH_FALLBACKS: dict[Formula, str] = {
    optimizers.unfused_adam: "with fused=False",
    optimizers.unfused_sgd: "with fused=False",
    optimizers.unfused_adagrad: "with fused=False",
    optimizers.unbatched_foreach: "with foreach=False",
}
"""These formulas are what PyTorch itself runs under another setting. Each is mapped to that setting."""

_FORMULAS: dict[str, Formula] = {
    r"_fused_adamw?_": optimizers.unfused_adam,
    r"_fused_sgd_": optimizers.unfused_sgd,
    r"_fused_adagrad_": optimizers.unfused_adagrad,
    r"_foreach_.*": optimizers.unbatched_foreach,
    r"(exp|log|sqrt|rsqrt|tanh|sigmoid|erf)_?": arithmetic.by_identity,
    r"b?mm": arithmetic.summed_products,
    r"sum": arithmetic.total,
    r"cumsum": arithmetic.running_total,
    r"argmax|argmin|max|min|topk|sort": arithmetic.by_ranking,
    r"index_add_?": indexing.index_add,
    r"scatter_add_?": indexing.scatter_add,
    r"_?index_put(_|_impl_)?": indexing.index_put,
    r"masked_scatter_?": indexing.masked_scatter,
    r"embedding_dense_backward": indexing.embedding_backward,
    r"_embedding_bag(_forward_only)?": indexing.embedding_bag,
    r"_embedding_bag_backward": indexing.embedding_bag_backward,
    r"convolution": windows.convolution,
    r"convolution_backward": windows.convolution_backward,
    r"avg_pool\dd": windows.average_pool,
    r"avg_pool\dd_backward": windows.average_pool_backward,
    r"_adaptive_avg_pool\dd": windows.adaptive_average_pool,
    r"_?adaptive_avg_pool\dd_backward": windows.adaptive_average_pool_backward,
    r"max_pool\dd_with_indices": windows.max_pool,
    r"(adaptive_)?max_pool\dd(_with_indices)?_backward": windows.max_pool_backward,
    r"(native|cudnn|miopen)_batch_norm": layers.batch_norm,
    r"_scaled_dot_product_flash_attention_for_cpu": layers.attention,
    r"_scaled_dot_product_flash_attention_for_cpu_backward": layers.attention_backward,
    r"_upsample_bi(linear|cubic)2d_aa": windows.antialiased,
    r"_upsample_bi(linear|cubic)2d_aa_backward": windows.antialiased_backward,
    r"_transformer_encoder_layer_fwd": layers.encoder_layer,
    r"mkldnn_rnn_layer": layers.lstm_layer,
    r"(reflection|replication)_pad\dd_backward": borrowed.derivative_of_decomposition,
    r"upsample_((bi|tri)?linear\dd|bicubic2d)_backward": borrowed.derivative_of_decomposition,
    r"(grid_sampler_2d|multi_margin_loss)_backward": borrowed.derivative_of_decomposition,
}

# PyTorch decomposes these operators into others, and benchmarks/audit_samples.py finds those decompositions right.
_DECOMPOSED = re.compile(
    r"(add|sub|rsub|addcmul|addcdiv|lerp|addmm|addmv|addr|baddbmm|clamp|clamp_m..|masked_fill|mean|var|std|var_mean|"
    r"std_mean|logsumexp|linalg_vector_norm|tri[lu]|roll|repeat|constant_pad_nd|index_fill|embedding|logaddexp|xlogy|"
    r"relu|threshold|glu|im2col|col2im|pixel_(un)?shuffle|affine_grid_generator|grid_sampler_2d|nll_loss(2d)?_forward|"
    r"(reflection|replication)_pad\dd|upsample_(bi|tri)?linear\dd|upsample_bicubic2d|log_sigmoid_forward|"
    r"binary_cross_entropy_with_logits|multi_margin_loss|_weight_norm_interface|_safe_softmax)_?|"
    r"(gelu|silu|mish|elu|leaky_relu|hardswish|hardsigmoid|hardtanh|softplus|_prelu_kernel|(mse|smooth_l1|huber)_loss|"
    r"soft_margin_loss|binary_cross_entropy|native_(layer|group)_norm|_(log_)?softmax)(_|_backward|_backward_data)?|"
    r"(tanh|sigmoid|threshold|log_sigmoid|logit|glu|nll_loss|nll_loss2d|native_batch_norm|native_dropout|unfold)_backward"
)


def find(operator: Any) -> Formula | None:
    formula = _find(operator)
    # PyTorch's decompositions import Dynamo, which costs a second and 100 MB, unless an optimizer has imported it.
    is_borrowed = formula in (borrowed.decomposition, borrowed.derivative_of_decomposition)
    return None if is_borrowed and "torch._dynamo" not in sys.modules else formula


def describe(formula: Formula) -> str:
    if formula in PYTORCH_FALLBACKS:
        return "the single-tensor operator" if formula is optimizers.unbatched_foreach else "the unfused optimizer"
    return "PyTorch's own decomposition" if formula.__module__ == borrowed.__name__ else "an independent formula"


@functools.lru_cache(maxsize=4096)
def _find(operator: torch._ops.OpOverload) -> Formula | None:
    name = operator._opname
    if operator.namespace != "aten" or any(argument.is_out for argument in operator._schema.arguments):
        return None
    for pattern, formula in _FORMULAS.items():
        if re.fullmatch(pattern, name):
            return formula
    is_decomposed = _DECOMPOSED.fullmatch(name) and operator in torch._decomp.decomposition_table
    return borrowed.decomposition if is_decomposed else None
