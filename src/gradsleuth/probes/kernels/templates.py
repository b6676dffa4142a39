"""The text of reproducers: a head that creates the arguments, and an ending for each kind of fault."""

HEAD = '''\
"""{title}

gradsleuth found this with torch {version}. This script needs only torch, and fails as long as the fault exists.
{values}
"""

from __future__ import annotations

{imports}import torch

OPERATOR = torch.ops.{operator}


def arguments(tensor, for_reference=False):
    """Return the call's arguments. `tensor` builds each tensor from its memory, shape, strides, offset and device."""
    generator = torch.Generator().manual_seed(0)

    def uniform(count, low, high, dtype):
        return (low + (high - low) * torch.rand(count, generator=generator, dtype=torch.float64)).to(dtype)

    args = [
{args}    ]
    kwargs = {{
{kwargs}    }}
    return args, kwargs


def as_in_the_run(memory, shape, strides, offset, device):
    return memory.to(device).as_strided(shape, strides, offset)

'''
COMPARISON = """
def contiguous_on_cpu(memory, shape, strides, offset, device):
    tensor = memory.as_strided(shape, strides, offset).clone(memory_format=torch.contiguous_format)
    return {widened}

{formulas}
def result(function, args, kwargs):
    {assignment}function(*args, **kwargs)
    return {address}.cpu().double()


got = result(OPERATOR, *arguments(as_in_the_run))
expected = result({reference}, *arguments(contiguous_on_cpu, for_reference=True))
{wrong}
print(f"torch {{torch.__version__}}: {{int(wrong.sum())}} of {{wrong.numel()}} elements are wrong")
print("got     ", got[wrong][:5].tolist())
print("expected", expected[wrong][:5].tolist())
assert not wrong.any()
"""
BEYOND_ROUNDING = "wrong = ((got - expected).abs().nan_to_num(torch.inf) > {tolerance:.3g}) & expected.isfinite()"
UNWRITTEN = """\
before = result(lambda *args, **kwargs: None, *arguments(contiguous_on_cpu, for_reference=True))
wrong = (got == before) & ((expected - before).abs() > {epsilon:.3g} * before.abs() + {tolerance:.3g})"""
SLOPES = """
def contiguous_on_cpu(memory, shape, strides, offset, device):
    tensor = memory.as_strided(shape, strides, offset).clone(memory_format=torch.contiguous_format)
    return tensor.double() if tensor.is_floating_point() else tensor


{source}

args, kwargs = arguments(contiguous_on_cpu, for_reference=True)
rows = [slopes(OPERATOR, args, kwargs, {address}, seed) for seed in range({directions})]
autograd, right, left = torch.tensor(rows).T
print(f"torch {{torch.__version__}}: derivatives along random directions")
print("autograd          ", autograd.tolist())
print("finite differences", right.tolist())
assert (autograd - (right + left) / 2).norm() <= {error} * right.norm()
"""
FILL = """
args, kwargs = arguments(as_in_the_run)
OPERATOR(*args, **kwargs)
wrong = args[0].cpu() == {mark}
print(f"torch {{torch.__version__}}: {{int(wrong.sum())}} of {{wrong.numel()}} elements were not written")
assert not wrong.any()
"""
CRASH = """
args, kwargs = arguments(as_in_the_run)
OPERATOR(*args, **kwargs)
print(f"torch {torch.__version__}: the operator returned without crashing")
"""
