"""Compare PyTorch's own operator samples, forward and backward, between plain and deep steps.

Usage: python benchmarks/exactness.py. It prints each operator whose bits differ, and exits with 1 if any do.
"""

import itertools
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

import gradsleuth

SAMPLES = 12  # This many samples are taken for each operator and dtype.
DTYPES = (torch.float32, torch.complex64)


def outcomes(op, dtype, module):
    """Return the bits of each sample's outputs and gradients, or the kind of error that it raised."""
    torch.manual_seed(0)
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    results = []
    for sample in itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=differentiable), SAMPLES):
        start = module(torch.ones(1))  # Calling a module starts the first deep step.
        torch.manual_seed(0)
        try:
            outputs = tensors(op(sample.input, *sample.args, **sample.kwargs))
            leaves = [each for each in tensors((sample.input, sample.args)) if each.requires_grad and each.is_leaf]
            sum((each.abs().square().sum() for each in outputs if each.requires_grad), start.sum()).backward()
            results.append([bits(each) for each in (*outputs, *tensors([leaf.grad for leaf in leaves]))])
        except (RuntimeError, NotImplementedError) as error:
            results.append(type(error))
    return results


def tensors(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def bits(tensor):
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg().reshape(-1)
    return dense.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes() if len(dense) else b""


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    module, samples, operators, differing = torch.nn.Linear(1, 1), 0, set(), []
    for op, dtype in itertools.product(op_db, DTYPES):
        if dtype not in op.supported_dtypes("cpu") or "empty" in op.name or "jiterator" in op.name:
            continue
        plain = outcomes(op, dtype, module)
        if plain != outcomes(op, dtype, module):
            continue  # Two unwatched runs of this operator already differ.
        with gradsleuth.watch(quiet=True, deep_at=range(1, SAMPLES + 1)) as run:
            deep = outcomes(op, dtype, module)
        samples, operators = samples + len(plain), operators | {op.full_name}
        if deep != plain or run.internal_errors:
            differing.append(op.full_name)
            print(op.full_name, dtype, *(error.message for error in run.internal_errors), flush=True)
    print(f"{len(set(differing))} of {len(operators)} operators differ, over {samples} samples")
    return bool(differing)


if __name__ == "__main__":
    sys.exit(main())
