"""Cast the arguments of common operators as CUDA's autocast does. Any other operator runs in the types that it gets."""

import functools

import torch

_LOWER = (
    "linear matmul mm bmm mv addmm addmv addbmm baddbmm einsum prelu conv1d conv2d conv3d conv_transpose1d "
    "conv_transpose2d.input conv_transpose3d.input convolution scaled_dot_product_attention lstm_cell gru_cell"
)
_FLOAT32 = (
    "exp expm1 log log1p log2 log10 pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar reciprocal rsqrt softplus "
    "layer_norm group_norm cosine_similarity cdist logsumexp nll_loss nll_loss2d mse_loss l1_loss smooth_l1_loss "
    "huber_loss kl_div binary_cross_entropy_with_logits softmax.int log_softmax.int sum sum.dim_IntList prod cumsum "
    "cumprod linalg_vector_norm"
)
_KEY = "AutocastPrivateUse1"
_KEYS = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))
_operators, _others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")


def _cast(value, dtype):
    if type(value) is list:
        return [_cast(each, dtype) for each in value]
    is_eligible = isinstance(value, torch.Tensor) and value.is_floating_point() and not value.is_cpu
    return value.to(dtype) if is_eligible and value.dtype is not torch.float64 else value


def _run(operator, dtype, *args, **kwargs):
    dtype = dtype or torch.get_autocast_dtype("sim")
    with torch._C._ExcludeDispatchKeyGuard(_KEYS):
        return operator(*_cast(list(args), dtype), **{key: _cast(each, dtype) for key, each in kwargs.items()})


def register():
    _others.fallback(torch.library.fallthrough_kernel, _KEY)
    for names, dtype in ((_LOWER, None), (_FLOAT32, torch.float32)):
        for name in names.split():
            family, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, family), overload or "default")
            _operators.impl(operator, functools.partial(_run, operator, dtype), _KEY)
