"""The functions that the sweep calls. Each result that requires a gradient is also backpropagated."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from gradsleuth.probes.sweep.tensors import Tensors

Case = Callable[[Tensors], Any]

_UNARY = "abs neg exp expm1 sin cos tanh sigmoid erf atan sign floor round square relu".split()  # noqa: SIM905
_POSITIVE = ["log", "log1p", "log2", "sqrt", "rsqrt", "reciprocal", "lgamma"]
_BINARY = ["add", "sub", "mul", "div", "pow", "maximum", "minimum", "atan2", "logaddexp", "xlogy", "remainder"]
_ACTIVATIONS = "gelu silu mish elu leaky_relu hardswish hardsigmoid hardtanh softplus logsigmoid".split()  # noqa: SIM905
_REDUCTIONS = ["sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "var", "std", "prod", "logsumexp"]
_ALONG_AN_AXIS = ["softmax", "log_softmax", "cumsum", "cumprod", "logcumsumexp", "cummax", "sort", "median"]
_DISTANCES = ["mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "cosine_similarity", "pairwise_distance"]
_IN_PLACE = ["add_", "sub_", "mul_", "div_", "pow_", "copy_", "clamp_min_"]
_FILLS = ["zero_", "neg_", "abs_", "exp_", "sqrt_", "sigmoid_", "tanh_", "relu_", "normal_", "uniform_", "bernoulli_"]
_WITH_OUT = ["add", "mul", "div", "maximum"]


def _running_statistics(t: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
    return t.out(4), t.out(4, low=0.5)


def _attention(t: Tensors, **options: Any) -> torch.Tensor:
    return F.scaled_dot_product_attention(t(2, 3, 9, 8), t(2, 3, 9, 8), t(2, 3, 9, 8), **options)


def _recurrent(function: Any, gates: int, t: Tensors) -> Any:
    x, weights = t(5, 3, 6), [t(gates * 8, 6, low=-0.5, high=0.5), t(gates * 8, 8, low=-0.5, high=0.5)]
    state = [t(1, 3, 8), t(1, 3, 8)] if function is torch.lstm else t(1, 3, 8)
    return function(x, state, weights, False, 1, 0.0, True, False, False)


def _bags(t: Tensors, **options: Any) -> torch.Tensor:
    table = t(9, 18)
    return F.embedding_bag(t.indices(9, 20), table, t.listed(0, 3, 11), **options)


_OTHERS: dict[str, Case] = {
    "add(alpha)": lambda t: torch.add(t(), t(5, 7), alpha=0.3),
    "mul(number)": lambda t: t() * 0.3,
    "rsub": lambda t: 1 - t(),
    "pow(number)": lambda t: t.positive() ** 1.5,
    "addcmul": lambda t: torch.addcmul(t(), t(), t(), value=0.5),
    "addcdiv": lambda t: torch.addcdiv(t(), t(), t.positive(), value=0.5),
    "lerp": lambda t: torch.lerp(t(), t(), t.probs()),
    "clamp": lambda t: t().clamp(-1, 1),
    "where": lambda t: torch.where(t.mask(), t(), t()),
    "comparisons": lambda t: [compare(t(), t()) for compare in (torch.gt, torch.le, torch.eq)],
    "any, all": lambda t: (t.mask().any(1), t.mask().all(1)),
    "nan_to_num": lambda t: t().nan_to_num(),
    "logit": lambda t: t.probs().logit(),
    "gelu(tanh)": lambda t: F.gelu(t(), approximate="tanh"),
    "glu": lambda t: F.glu(t(), 1),
    "prelu": lambda t: F.prelu(t(), t(4)),
    "addcmul_": lambda t: t.out().addcmul_(t.fixed(), t.fixed(), value=0.5),
    "addcdiv_": lambda t: t.out().addcdiv_(t.fixed(), t.fixed(low=0.5), value=0.5),
    "lerp_": lambda t: t.out().lerp_(t.fixed(), 0.3),
    "clamp_": lambda t: t.out().clamp_(-1, 1),
    "fill_": lambda t: t.out().fill_(3),
    "masked_fill_": lambda t: t.out().masked_fill_(t.mask(), 3),
    "masked_scatter_": lambda t: t.out().masked_scatter_(t.mask(), t.fixed()),
    "index_add_": lambda t: t.out().index_add_(2, t.indices(5, 9), t.fixed(2, 4, 9, 7), alpha=0.5),
    "index_copy_": lambda t: t.out().index_copy_(2, t.distinct(5, 3), t.fixed(2, 4, 3, 7)),
    "index_fill_": lambda t: t.out().index_fill_(2, t.indices(5, 3), 3),
    "index_put_": lambda t: t.out(9, 18).index_put_((t.distinct(9, 4),), t.fixed(4, 18)),
    "index_put_(accumulate)": lambda t: t.out(9, 18).index_put_((t.indices(9, 14),), t.fixed(14, 18), True),
    "scatter_": lambda t: t.out().scatter_(3, t.indices(7, 2, 4, 5, 1), t.fixed()),
    "scatter_add_": lambda t: t.out().scatter_add_(3, t.indices(7, 2, 4, 5, 7), t.fixed()),
    "addmm_": lambda t: t.out(9, 18).addmm_(t.fixed(9, 11), t.fixed(11, 18), beta=0.5),
    "tril_": lambda t: t.out().tril_(),
    "mm(out)": lambda t: torch.mm(out=t.out(9, 18), input=t.fixed(9, 11), mat2=t.fixed(11, 18)),
    "bmm(out)": lambda t: torch.bmm(out=t.out(2, 9, 18), input=t.fixed(2, 9, 11), mat2=t.fixed(2, 11, 18)),
    "sum(out)": lambda t: torch.sum(out=t.out(2, 5, 7), input=t.fixed(), dim=1),
    "cumsum(out)": lambda t: torch.cumsum(out=t.out(), input=t.fixed(), dim=1),
    "cat(out)": lambda t: torch.cat(out=t.out(4, 4, 5, 7), tensors=[t.fixed(), t.fixed()]),
    "index_select(out)": lambda t: torch.index_select(out=t.out(), input=t.fixed(), dim=2, index=t.indices(5, 5)),
    "upload": lambda t: (t.out().copy_(t.host()), t.host().to(t.device), t.host().to(t.device, torch.float32)),
    "download": lambda t: (t.host(writable=True).copy_(t.fixed()), t().cpu(), t.fixed().to("cpu", torch.float32)),
    "casts": lambda t: (t().float(), t().half(), t().bfloat16(), t.fixed().long()),
    "contiguous": lambda t: (t().clone(), t().contiguous(), t().contiguous(memory_format=torch.channels_last)),
    "mm": lambda t: t(9, 11) @ t(11, 18),
    "bmm": lambda t: t(3, 9, 11) @ t(3, 11, 18),
    "mv": lambda t: t(9, 18) @ t(18),
    "dot": lambda t: t(37) @ t(37),
    "linear": lambda t: F.linear(t(9, 11), t(18, 11), t(18)),
    "baddbmm": lambda t: torch.baddbmm(t(3, 9, 18), t(3, 9, 11), t(3, 11, 18), beta=0.5, alpha=2),
    "cdist": lambda t: torch.cdist(t(2, 9, 11), t(2, 6, 11)),
    "norm": lambda t: (t().norm(), t().norm(1, dim=1), t().norm(torch.inf, dim=3)),
    "var_mean": lambda t: torch.var_mean(t(), (0, 2, 3)),
    "topk": lambda t: t().topk(3, 2),
    "cat": lambda t: torch.cat([t(), t()], 1),
    "stack": lambda t: torch.stack([t(), t()], 2),
    "slices": lambda t: (t()[:, 1:3], t()[:, :, 2], t().diagonal(0, 2, 3), t().unfold(3, 3, 2)),
    "flip": lambda t: t().flip(1, 3),
    "roll": lambda t: t().roll(2, 3),
    "repeat": lambda t: (t().repeat(1, 2, 1, 2), t().repeat_interleave(2, 1)),
    "triu": lambda t: t().triu(1),
    "gather": lambda t: t().gather(3, t.indices(7, 2, 4, 5, 9)),
    "index": lambda t: t()[:, t.indices(4, 9), :, t.indices(7, 9)],
    "index_select": lambda t: t().index_select(2, t.indices(5, 9)),
    "masked_select": lambda t: t().masked_select(t.mask()),
    "masked_fill": lambda t: t().masked_fill(t.mask(), 3),
    "scatter_add": lambda t: t().scatter_add(3, t.indices(7, 2, 4, 5, 7), t()),
    "scatter_reduce": lambda t: t().scatter_reduce(3, t.indices(7, 2, 4, 5, 7), t(), "amax"),
    "nonzero": lambda t: t.mask().nonzero(),
    "one_hot": lambda t: F.one_hot(t.indices(9, 4, 6), 9),
    "embedding": lambda t: F.embedding(t.indices(9, 4, 6), t(9, 18), padding_idx=1),
    "embedding(scale_grad_by_freq)": lambda t: F.embedding(t.indices(9, 4, 6), t(9, 18), scale_grad_by_freq=True),
    "embedding_bag(sum)": lambda t: _bags(t, mode="sum", per_sample_weights=t(20)),
    "embedding_bag(mean)": lambda t: _bags(t, mode="mean", padding_idx=1),
    "embedding_bag(max)": lambda t: _bags(t, mode="max"),
    "embedding_bag(scale_grad_by_freq)": lambda t: _bags(t, mode="sum", scale_grad_by_freq=True),
    "conv1d": lambda t: F.conv1d(t(2, 4, 11), t(6, 4, 3), t(6), 2, 1),
    "conv2d": lambda t: F.conv2d(t(), t(6, 4, 3, 3), t(6), padding=1),
    "conv2d(depthwise)": lambda t: F.conv2d(t(), t(4, 1, 2, 2), None, dilation=2, groups=4),
    "conv2d(1x1)": lambda t: F.conv2d(t(1, 4, 5, 7), t(6, 4, 1, 1), stride=2),
    "conv3d": lambda t: F.conv3d(t(2, 3, 4, 5, 6), t(4, 3, 2, 2, 2), t(4)),
    "conv_transpose2d": lambda t: F.conv_transpose2d(t(), t(4, 3, 2, 2), t(3), 2, output_padding=1),
    "max_pool2d": lambda t: F.max_pool2d(t(), 3, 2, 1, ceil_mode=True),
    "max_pool3d": lambda t: F.max_pool3d(t(2, 3, 4, 5, 6), 2),
    "avg_pool2d": lambda t: F.avg_pool2d(t(), 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "avg_pool3d": lambda t: F.avg_pool3d(t(2, 3, 4, 5, 6), 2),
    "adaptive_avg_pool2d": lambda t: F.adaptive_avg_pool2d(t(), (3, 2)),
    "adaptive_max_pool2d": lambda t: F.adaptive_max_pool2d(t(), (3, 2)),
    "grid_sample": lambda t: F.grid_sample(t(), t(2, 3, 6, 2, low=-1, high=1), align_corners=False),
    "interpolate(antialias)": lambda t: F.interpolate(t(), (3, 4), mode="bilinear", antialias=True),
    "pixel_shuffle": lambda t: F.pixel_shuffle(t(), 2),
    "unfold": lambda t: F.unfold(t(), 2, padding=1),
    "batch_norm": lambda t: F.batch_norm(t(), *_running_statistics(t), t(4), t(4), training=True),
    "batch_norm(eval)": lambda t: F.batch_norm(t(), *_running_statistics(t), t(4), t(4)),
    "batch_norm(one sample)": lambda t: F.batch_norm(t(1, 4, 5, 7), None, None, t(4), t(4), training=True),
    "instance_norm": lambda t: F.instance_norm(t(), weight=t(4), bias=t(4)),
    "instance_norm(one sample)": lambda t: F.instance_norm(t(1, 4, 5, 7), weight=t(4), bias=t(4)),
    "group_norm": lambda t: F.group_norm(t(), 2, t(4), t(4)),
    "layer_norm": lambda t: F.layer_norm(t(), (5, 7), t(5, 7), t(5, 7)),
    "rms_norm": lambda t: F.rms_norm(t(), (7,), t(7)),
    "weight_norm": lambda t: torch._weight_norm(t(), t(2, 1, 1, 1)),
    "attention": _attention,
    "attention(causal)": lambda t: _attention(t, is_causal=True),
    "attention(mask)": lambda t: _attention(t, attn_mask=t.fixed(2, 3, 9, 9)),
    "lstm": functools.partial(_recurrent, torch.lstm, 4),
    "gru": functools.partial(_recurrent, torch.gru, 3),
    "cross_entropy": lambda t: F.cross_entropy(t(9, 11), t.indices(11, 9), t.fixed(11, low=0.5), ignore_index=2),
    "cross_entropy(images)": lambda t: F.cross_entropy(t(), t.indices(4, 2, 5, 7), reduction="none"),
    "nll_loss": lambda t: F.nll_loss(t(9, 11), t.indices(11, 9), reduction="none"),
    "binary_cross_entropy": lambda t: F.binary_cross_entropy(t.probs(), t.fixed(low=0, high=1), reduction="none"),
    "binary_cross_entropy_with_logits": lambda t: F.binary_cross_entropy_with_logits(t(), t.fixed(low=0, high=1)),
    "kl_div": lambda t: F.kl_div(t(), t.probs(), reduction="batchmean"),
    "ctc_loss": lambda t: F.ctc_loss(
        t(12, 2, 5).log_softmax(2), t.indices(4, 2, 3) + 1, t.listed(12, 10), t.listed(3, 2)
    ),
    "clip_grad_norm_": lambda t: torch._foreach_norm([t.fixed(), t.fixed(9, 18)]),
}


def cases() -> dict[str, Case]:
    families: list[tuple[list[str], str, Callable[[str, Tensors], Any]]] = [
        (_UNARY, "{}", lambda name, t: getattr(torch, name)(t())),
        (_POSITIVE, "{}", lambda name, t: getattr(torch, name)(t.positive())),
        (_BINARY, "{}", lambda name, t: getattr(torch, name)(t.positive(), t.positive())),
        (_ACTIVATIONS, "{}", lambda name, t: getattr(F, name)(t())),
        (_REDUCTIONS, "{}", lambda name, t: [getattr(torch, name)(t(), axis) for axis in (1, 3)]),
        (["sum", "mean", "max", "argmax"], "{}(all)", lambda name, t: getattr(torch, name)(t())),
        (_ALONG_AN_AXIS, "{}", lambda name, t: [getattr(torch, name)(t(), axis) for axis in (1, 3)]),
        (_DISTANCES, "{}", lambda name, t: getattr(F, name)(t(), t())),
        (_IN_PLACE, "{}", lambda name, t: getattr(t.out(low=0.5), name)(t.fixed(low=0.5))),
        (_FILLS, "{}", lambda name, t: getattr(t.out(low=0.1, high=0.9), name)()),
        (_WITH_OUT, "{}(out)", lambda op, t: getattr(torch, op)(out=t.out(), input=t.fixed(), other=t.fixed(low=1))),
        (["constant", "reflect", "replicate"], "pad({})", lambda mode, t: F.pad(t(), (1, 2, 2, 1), mode)),
        (["nearest", "bilinear", "bicubic"], "interpolate({})", lambda mode, t: F.interpolate(t(), (8, 9), mode=mode)),
    ]
    found = {label.format(name): functools.partial(run, name) for names, label, run in families for name in names}
    return {**found, **_OTHERS}
