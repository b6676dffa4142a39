"""Audit every call in PyTorch's own operator samples, forward and backward, to look for false alarms.

Usage: python benchmarks/audit_samples.py [NAME ...]. It prints each operator that is flagged, to be confirmed by hand.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db

from gradsleuth.capture.tape import exactness
from gradsleuth.probes.sweep.cases import CaseRunner
from gradsleuth.probes.sweep.tensors import DTYPES, Tensors

SAMPLES = 24  # This many samples are taken for each operator and dtype, evenly spread over all of its samples.


def case(op, sample):
    def run(tensors):
        tensors.leaves += [
            each for each in torch.utils._pytree.tree_leaves((sample.input, sample.args)) if is_leaf(each)
        ]
        return op(sample.input, *sample.args, **sample.kwargs)

    return run


def is_leaf(value):
    return isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf


def main(names):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    exactness.install()
    cpu, folder, flagged = torch.device("cpu"), Path(tempfile.mkdtemp()), set()

    def on_row(row):
        if (row.key, *row.dtypes) not in flagged:
            flagged.add((row.key, *row.dtypes))
            print(
                row.operator, *row.dtypes, row.trigger, *row.layouts, row.detail, row.reproducer, sep=" | ", flush=True
            )

    runner = CaseRunner(cpu, folder, on_row)
    for op in op_db:
        if (names and op.name not in names) or "jiterator" in op.name or "sparse" in op.name:
            continue
        for dtype in (each for each in DTYPES if each in op.supported_dtypes("cpu")):
            torch.manual_seed(0)
            differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
            samples = list(op.sample_inputs("cpu", dtype, requires_grad=differentiable))
            for sample in samples[:: -(-len(samples) // SAMPLES) or 1]:
                for each in (sample, sample.noncontiguous()) if is_strided(sample) else (sample,):
                    runner.attempt(op.name, case(op, each), Tensors(cpu, dtype))
    operators = {key[0] for key, *_ in flagged}
    print(f"{len(operators)} of {len(runner.operators)} operators are flagged, over {runner.calls} kinds of call")


def is_strided(sample):
    leaves = torch.utils._pytree.tree_leaves((sample.input, sample.args, sample.kwargs))
    return all(each.layout is torch.strided for each in leaves if isinstance(each, torch.Tensor))


if __name__ == "__main__":
    main(sys.argv[1:])
