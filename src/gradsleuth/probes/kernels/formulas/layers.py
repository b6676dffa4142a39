"""Formulas for the fused kernels of whole layers."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor


def batch_norm(
    operator: Any,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor]:
    x = x.movedim(1, -1)
    samples = x.reshape(-1, x.shape[-1])
    mean = samples.mean(0)
    squares = (samples - mean).square().sum(0)
    variance = squares / len(samples)
    if running_mean is not None and running_var is not None:
        if training:
            running_mean.mul_(1 - momentum).add_(momentum * mean)
            running_var.mul_(1 - momentum).add_(momentum * squares / (len(samples) - 1))
        else:
            mean, variance = running_mean, running_var
    result = (x - mean) / (variance + eps) ** 0.5 * (1 if weight is None else weight) + (0 if bias is None else bias)
    return (result.movedim(-1, 1).to(x.dtype),)


def attention_scores(
    query: Tensor, key: Tensor, dropout: float, causal: bool, mask: Tensor | None, scale: float
) -> Tensor:
    if dropout or query.shape[:-1].numel() * key.shape[-2] > 1 << 21:
        raise NotImplementedError
    scores = query @ key.transpose(-1, -2) * scale + (0 if mask is None else mask)
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
    return scores.masked_fill(future, -math.inf) if causal else scores


def attention(
    operator: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor]:
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = attention_scores(query, key, dropout, causal, attn_mask, scale)
    return ((scores - scores.logsumexp(-1, True)).exp() @ value,)


def attention_backward(
    operator: Any,
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    logsumexp: Tensor,
    dropout: float,
    causal: bool,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    group_size = query.shape[1] // key.shape[1]
    key, value = (each.repeat_interleave(group_size, 1) for each in (key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = attention_scores(query, key, dropout, causal, attn_mask, scale)
    weights = (scores - logsumexp.unsqueeze(-1)).exp().to(query.dtype)
    grad_scores = weights * (gradient @ value.transpose(-1, -2) - (gradient * result).sum(-1, True)) * scale
    shared = (grad_scores.transpose(-1, -2) @ query, weights.transpose(-1, -2) @ gradient)
    return (grad_scores @ key, *(each.unflatten(1, (-1, group_size)).sum(2) for each in shared))


def lstm_layer(operator: Any, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    weight_ih, weight_hh, bias, state_bias, state, cell, reverse, packed, _, _, _, has_biases, *_ = rest
    if packed or len(x) > 256:
        raise NotImplementedError
    inputs = x @ weight_ih.T + (bias + state_bias if has_biases else 0)
    outputs = []
    for step in inputs.flip(0) if reverse else inputs:
        input_gate, forget_gate, candidate, output_gate = (step + state @ weight_hh.T).chunk(4, -1)
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        state = output_gate.sigmoid() * cell.tanh()
        outputs.append(state)
    return torch.stack(outputs[::-1] if reverse else outputs), state, cell


def encoder_layer(operator: Any, x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """Compute what the fused kernel of `TransformerEncoderLayer` computes in evaluation."""
    gelu, norm_first, eps = rest[4:7]
    in_proj, out_proj, *norms, linear1, linear2 = (rest[n : n + 2] for n in (0, 2, 7, 9, 11, 13))
    mask, mask_type = (*rest[15:], None, None)[:2]
    if mask is not None and mask.dtype is torch.bool:
        mask = x.new_zeros(mask.shape).masked_fill(mask, -math.inf)
    if mask is not None and mask_type == 1:  # Type 1 is a key padding mask.
        mask = mask[:, None, None]
    functional = torch.nn.functional

    def attend(x: Tensor) -> Tensor:
        query, key, value = functional.linear(x, *in_proj).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        weights = attention_scores(query, key, 0, False, mask, (width // heads) ** -0.5).softmax(-1)
        return functional.linear((weights @ value).transpose(1, 2).flatten(2), *out_proj)

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, *linear1)
        return functional.linear(functional.gelu(hidden) if gelu else hidden.relu(), *linear2)

    for block, (scale, shift) in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], scale, shift, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], scale, shift, eps)
    return x
