"""Compare PyTorch's own operator samples, forward and backward, between plain and deep steps.

Usage: python benchmarks/exactness.py [DEVICE]. It prints each operator whose bits differ, and exits with 1 if any do.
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


def outcomes(op, dtype, module, device):
    """Return the bits of each sample's outputs and gradients, or the kind of error that it raised."""
    torch.manual_seed(0)
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes(device.type)
    results = []
    for sample in itertools.islice(op.sample_inputs(str(device), dtype, requires_grad=differentiable), SAMPLES):
        start = module(torch.ones(1, device=device))  # Calling a module starts the first deep step.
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
    dense = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg().reshape(-1)
    return dense.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes() if len(dense) else b""


def cases(device):
    """Return each operator with each dtype that it supports, unless its results are uninitialised or compiled."""
    pairs = itertools.product(op_db, DTYPES)
    supported = [(op, dtype) for op, dtype in pairs if dtype in op.supported_dtypes(device.type)]
    return [(op, dtype) for op, dtype in supported if "empty" not in op.name and "jiterator" not in op.name]


def compare(op, dtype, device):
    """Return the number of samples that could be compared, and what is wrong, which is "" if nothing is."""
    module = torch.nn.Linear(1, 1).to(device)
    try:
        plain = outcomes(op, dtype, module, device)
    except (RuntimeError, TypeError):
        return 0, ""  # The device cannot make this operator's samples.
    if plain != outcomes(op, dtype, module, device):
        return 0, ""  # Two unwatched runs of this operator already differ.
    with gradsleuth.watch(quiet=True, deep_at=range(1, SAMPLES + 1)) as run:
        deep = outcomes(op, dtype, module, device)
    errors = "; ".join(error.message for error in run.internal_errors)
    return len(plain), errors or ("" if deep == plain else "its bits differ")


def main(device="cpu"):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    device, samples, operators, differing = torch.device(device), 0, set(), set()
    for op, dtype in cases(device):
        count, problem = compare(op, dtype, device)
        samples, operators = samples + count, operators | ({op.full_name} if count else set())
        if problem:
            differing.add(op.full_name)
            print(op.full_name, dtype, problem, flush=True)
    print(f"{len(differing)} of {len(operators)} operators differ, over {samples} samples")
    return bool(differing)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
