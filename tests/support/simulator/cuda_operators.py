"""Dispatch the operators that only CUDA has, where CUDA would, and compute them with those of the CPU."""

import math

import torch

from simulator import kernels

_aten = torch.ops.aten


def _batch_norm(x, weight, bias, mean, variance, training, momentum, eps, cudnn_enabled):
    has_statistics = mean is not None and variance is not None
    if (
        weight is not None
        and bias is not None
        and (training or has_statistics)
        and x.dim() >= 3
        and x.dtype is not torch.bfloat16
    ):
        return _aten.cudnn_batch_norm(x.contiguous(), weight, bias, mean, variance, training, momentum, eps)[0]
    return _aten.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)[0]


def _cudnn_batch_norm(*args):
    return *_aten.native_batch_norm(*args), torch.empty(0, dtype=torch.uint8)


def _cudnn_batch_norm_backward(x, gradient, weight, mean, variance, saved_mean, saved_scale, eps, reserve):
    statistics = mean, variance, saved_mean, saved_scale
    return _aten.native_batch_norm_backward(gradient, x, weight, *statistics, True, eps, [True] * 3)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    if query.dim() != 4 or enable_gqa or query.dtype is torch.float64:
        return _aten.scaled_dot_product_attention.default.decompose(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if attn_mask is not None:
        if attn_mask.dtype is torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -math.inf).to(query.dtype)
        attn_mask = attn_mask.expand(*query.shape[:-1], key.shape[-2])
    arguments = query, key, value, attn_mask, torch.is_grad_enabled(), dropout_p, is_causal
    return _aten._scaled_dot_product_efficient_attention(*arguments, scale=scale)[0]


def _attention_weights(query, key, bias, dropout_p, is_causal, scale, seed):
    """Return the probabilities, the factors by which dropout multiplies them, and the scale."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = query.float() @ key.float().mT * scale + (0 if bias is None else bias)
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    kept = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed))) >= dropout_p
    return _aten._safe_softmax(scores, -1), kept / (1 - dropout_p), scale


def _efficient_attention(query, key, value, bias, keeps_sums, dropout_p=0.0, is_causal=False, *, scale=None):
    seed = torch.randint(2**31, ()) if dropout_p else torch.tensor(0)
    weights, kept, _ = _attention_weights(query, key, bias, dropout_p, is_causal, scale, seed)
    result = (weights * kept @ value.float()).to(query.dtype)
    return result, torch.zeros(query.shape[:-1]), seed, torch.tensor(0)


def _efficient_attention_backward(
    gradient, query, key, value, bias, result, sums, seed, offset, dropout_p, wanted, is_causal=False, *, scale=None
):
    weights, kept, scale = _attention_weights(query, key, bias, dropout_p, is_causal, scale, seed)
    of_weights = gradient.float() @ value.float().mT * kept
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    parts = of_scores @ key.float() * scale, of_scores.mT @ query.float() * scale
    return tuple(part.to(query.dtype) for part in (*parts, (weights * kept).mT @ gradient.float(), of_scores))


def _with_bias(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    entry, forget, new, out = (_with_bias(from_input, input_bias) + _with_bias(from_hidden, hidden_bias)).chunk(4, 1)
    entry, forget, new, out = entry.sigmoid(), forget.sigmoid(), new.tanh(), out.sigmoid()
    cell = forget * cell + entry * new
    return out * cell.tanh(), cell, torch.cat([entry, forget, new, out], 1)


def _lstm_cell_backward(of_hidden, of_cell, before, after, gates, has_bias):
    entry, forget, new, out = gates.chunk(4, 1)
    of_hidden = torch.zeros_like(after) if of_hidden is None else of_hidden
    of_cell = _with_bias(of_hidden * out * (1 - after.tanh() ** 2), of_cell)
    parts = of_cell * new * entry * (1 - entry), of_cell * before * forget * (1 - forget)
    of_gates = torch.cat([*parts, of_cell * entry * (1 - new**2), of_hidden * after.tanh() * out * (1 - out)], 1)
    return of_gates, of_cell * forget, of_gates.sum(0) if has_bias else None


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    x, h = _with_bias(from_input, input_bias).chunk(3, 1), _with_bias(from_hidden, hidden_bias).chunk(3, 1)
    reset, update = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    new = (x[2] + reset * h[2]).tanh()
    return new + update * (hidden - new), torch.cat([reset, update, new, hidden, h[2]], 1)


def _gru_cell_backward(gradient, saved, has_bias):
    reset, update, new, hidden, from_hidden = saved.chunk(5, 1)
    of_new = gradient * (1 - update) * (1 - new**2)
    shared = of_new * from_hidden * reset * (1 - reset), gradient * (hidden - new) * update * (1 - update)
    of_x, of_h = torch.cat([*shared, of_new], 1), torch.cat([*shared, of_new * reset], 1)
    return of_x, of_h, gradient * update, *((of_x.sum(0), of_h.sum(0)) if has_bias else (None, None))


def register():
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        kernels.provide(_aten.batch_norm.default, _batch_norm, key)
        kernels.provide(_aten.scaled_dot_product_attention.default, _attention, key)
    for name, kernel in {
        "cudnn_batch_norm": _cudnn_batch_norm,
        "cudnn_batch_norm_backward": _cudnn_batch_norm_backward,
        "_scaled_dot_product_efficient_attention": _efficient_attention,
        "_scaled_dot_product_efficient_attention_backward": _efficient_attention_backward,
        "_thnn_fused_lstm_cell": _lstm_cell,
        "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
        "_thnn_fused_gru_cell": _gru_cell,
        "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    }.items():
        kernels.implement(getattr(_aten, name).default, kernel)
