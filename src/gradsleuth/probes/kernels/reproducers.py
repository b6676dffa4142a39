"""Write a reproducer: a script that shows a kernel's fault and needs only torch."""

from __future__ import annotations

import base64
import inspect
import math
import textwrap
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from gradsleuth.facts.kernels import Layout
from gradsleuth.probes.gradcheck.differences import KERNEL_TOLERANCE
from gradsleuth.probes.kernels import finite_differences, host_tensors, judge, templates
from gradsleuth.probes.kernels.calls import CopiedCall, Formula, ResultKey, by_name, map_items
from gradsleuth.probes.kernels.host_tensors import FLOATS, HostTensor
from gradsleuth.probes.kernels.judge import KernelVerdict
from gradsleuth.redaction import redact

T = TypeVar("T")

MAX_LISTED_VALUES = 128  # A script lists up to this many of the run's own values for a tensor, and compresses more.

# Any values in the run's range are valid for these arguments. Offsets and lengths, by contrast, must be consistent.
_INDICES = ("index", "indices", "target", "mask", "condition")


@dataclass(frozen=True)
class Reproducer:
    text: str
    own_values: tuple[str, ...] = ()  # The script holds the user's data for these arguments.


def for_verdict(verdict: KernelVerdict, private: bool) -> Reproducer:
    """Reproduce the fault with as few of the run's values as possible. With `private`, warn about any that remain."""

    def same_fault(generated: CopiedCall) -> KernelVerdict | None:
        results = generated.run()
        found = None if results is None else judge.examine(generated, results)
        return found if found is not None and _first_remedy(found) == _first_remedy(verdict) else None

    call = verdict.reference.original
    found, kept = _generate_values(call, same_fault)
    if found is None:  # A sum saturates most readily when its terms have the same sign and similar sizes.
        uniform = call.varied(lambda x: x.with_values(_similar_sizes(x.values)) if x.values.dtype in FLOATS else x)
        found, fewer = _generate_values(uniform, same_fault)
        call, kept = (call, kept) if found is None else (uniform, fewer)
    verdict = found or verdict
    reference, flaw = verdict.reference, verdict.flaw
    wide = reference.call.dtype
    formula = reference.formula
    ending = templates.COMPARISON.format(
        widened=f"tensor.to({wide}) if tensor.is_floating_point() else tensor" if wide != call.dtype else "tensor",
        formulas="".join(f"\n{source}\n" for source in _formula_sources(formula)),
        assignment="returned = " if flaw.address.argument is None else "",
        address=_address(call, flaw.address),
        reference=f"lambda *args, **kwargs: {formula.__name__}(OPERATOR, *args, **kwargs)" if formula else "OPERATOR",
        wrong=(templates.UNWRITTEN if flaw.unwritten else templates.BEYOND_ROUNDING).format(
            tolerance=_tolerance(verdict), epsilon=torch.finfo(call.dtype).eps if call.dtype in FLOATS else 0
        ),
    )
    mismatch = verdict.mismatch
    title = f"{call.operator} is wrong in {mismatch.dtype} on {' to '.join(mismatch.devices)}."
    title += "".join(f"\nIt is right {variant.change}." for variant in mismatch.working_variants)
    return _script(call, reference.call, kept, title, ending, private=private)


def for_gradient(call: CopiedCall, name: str, private: bool) -> Reproducer:
    _, kept = _generate_values(call, lambda generated: finite_differences.examine(generated, name))
    ending = templates.SLOPES.format(
        source=inspect.getsource(finite_differences.slopes),
        address=_address(call, ResultKey(name, None)),
        directions=finite_differences.DIRECTIONS,
        error=KERNEL_TOLERANCE,
    )
    title = f"The gradient of {call.operator} for {name} disagrees with finite differences."
    return _script(call, call.on_host().widened(torch.float64), kept, title, ending, private=private)


def for_random_fill(call: CopiedCall) -> Reproducer:
    destination = call.tensors[0]
    call = call.replaced(self=destination.with_values(torch.full_like(destination.values, judge.SENTINEL)))
    title = f"{call.operator} leaves a {destination.layout.value} tensor unwritten on {destination.device}."
    return _script(call, call, (), title, templates.FILL.format(mark=judge.SENTINEL))


def for_crash(call: CopiedCall) -> Reproducer:
    """Reproduce a crash in the sweep. The sweep's values are nobody's data, so the script keeps them all."""
    names = {each.original.name for each in call.tensors}
    title = f"{call.operator} crashes the process on {call.devices[0]}."
    return _script(call, call, names, title, templates.CRASH)


def _generate_values(call: CopiedCall, shows: Callable[[CopiedCall], T | None]) -> tuple[T | None, set[str]]:
    """Return the fault that `shows` finds on generated values, and the arguments that must keep their real values."""
    needed = {each.original.name for each in call.tensors if not _can_generate(each)}
    integers = {each.original.name for each in call.tensors if each.values.dtype not in FLOATS}
    for kept in (needed, needed | integers):
        if (found := shows(_as_scripted(call, kept))) is not None:
            return found, kept
    return None, {each.original.name for each in call.tensors}


def _first_remedy(verdict: KernelVerdict) -> str | None:
    return next((variant.change for variant in verdict.mismatch.working_variants), None)


def _similar_sizes(values: torch.Tensor) -> torch.Tensor:
    sizes = values.abs().nan_to_num(0, 0)
    return sizes.clamp(min=sizes.max() / 2) if values.numel() else values


def _as_scripted(call: CopiedCall, kept: Collection[str]) -> CopiedCall:
    """Return the call with exactly the tensors that its script would create."""
    scope: dict[str, Any] = {}
    exec(_script(call, call, kept, "", "").text, scope)
    originals = iter(call.tensors)

    def rebuild(memory: torch.Tensor, shape: Any, strides: Any, offset: int, _: str) -> HostTensor:
        return next(originals).with_values(host_tensors.read(memory.as_strided(shape, strides, offset)))

    return call.replaced(**by_name(call.traits, *scope["arguments"](rebuild)))


def _tolerance(verdict: KernelVerdict) -> float:
    """Return a tolerance that is below most of the observed errors, all of which exceed rounding."""
    flaw = verdict.flaw
    typical = float(flaw.errors[flaw.wrong].median())
    return typical * (0.25 if flaw.unwritten else 0.75) if math.isfinite(typical) else flaw.scale


def _script(
    call: CopiedCall, reference: CopiedCall, kept: Collection[str], title: str, ending: str, *, private: bool = False
) -> Reproducer:
    def as_source(name: str, item: Any) -> str:
        if not isinstance(item, HostTensor):
            return _constant(item)
        memory = _literal(item.memory()) if name in kept else _generated(item)
        return f"tensor({memory}, {tuple(item.values.shape)}, {item.strides}, {item.offset}, {str(item.device)!r})"

    lines = []
    for position, (name, text) in enumerate(map_items(as_source, call.arguments).items()):
        text = text if isinstance(text, str) else f"[{', '.join(text)}]"
        item, other = call.arguments[name], reference.arguments[name]
        if isinstance(item, torch.dtype | torch.device | bool) and item != other:
            text = f"{_constant(other)} if for_reference else {text}"
        lines.append(f"        {text},  # {name}\n" if position < call.positional else f"        {name!r}: {text},\n")
    body = "".join(lines) + ending
    modules = [name for name in ("base64", "importlib", "itertools", "math", "zlib") if f"{name}." in body]
    own = tuple(sorted(kept)) if private else ()
    warning = f"THIS SCRIPT HOLDS DATA FROM YOUR RUN: the values of {', '.join(own)}. Check them before you share it."
    head = templates.HEAD.format(
        title=title,
        version=torch.__version__,
        values=textwrap.fill(warning, 110) if own else "All its values are generated.",
        imports="".join(f"import {name}\n" for name in modules) + "\n" * bool(modules),
        operator=call.operator,
        args="".join(lines[: call.positional]),
        kwargs="".join(lines[call.positional :]),
    )
    return Reproducer(head + ending, own)


def _can_generate(tensor: HostTensor) -> bool:
    values = tensor.values
    if values.dtype in FLOATS or not values.numel():
        return True
    # A mask must keep its number of true elements, which is impossible if some of its memory is unused.
    countable = values.dtype is not torch.bool or tensor.layout not in (Layout.SLICED, Layout.OVERLAPPING)
    return tensor.original.name in _INDICES and countable and values.dtype is not torch.uint8


def _generated(tensor: HostTensor) -> str:
    values, memory = tensor.values, tensor.memory()
    count, dtype = len(memory), values.dtype
    if not values.numel():
        return f"torch.zeros({count}, dtype={dtype})"
    if dtype is torch.bool:
        used = math.prod(size for size, stride in zip(values.shape, tensor.strides, strict=True) if stride)
        mask = f"torch.randperm({used}, generator=generator) < {int(memory.sum())}"
        return f"torch.nn.functional.pad({mask}, {(tensor.offset, count - tensor.offset - used)})"
    if dtype not in FLOATS:
        limits = f"{int(values.min())}, {int(values.max()) + 1}"
        return f"torch.randint({limits}, ({count},), generator=generator, dtype={dtype})"
    low, high = (float(each) for each in values.double().nan_to_num(0, 0, 0).clamp(-1e30, 1e30).aminmax())
    if low == high and low.is_integer():
        return f"torch.full(({count},), {low}, dtype={dtype})"
    return f"uniform({count}, {low:.2g}, {high:.2g}, {dtype})"


def _literal(memory: torch.Tensor) -> str:
    if len(memory) <= MAX_LISTED_VALUES:
        return f"torch.tensor([{', '.join(map(_constant, memory.tolist()))}], dtype={memory.dtype})"
    packed = base64.b64encode(zlib.compress(bytes(memory.view(torch.uint8).tolist()))).decode()
    return f"torch.frombuffer(bytearray(zlib.decompress(base64.b64decode({packed!r}))), dtype={memory.dtype})"


def _constant(item: object) -> str:
    if isinstance(item, float) and not math.isfinite(item):
        return f"float({str(item)!r})"
    if isinstance(item, torch.device):
        return f"torch.device({str(item)!r})"
    return "None" if isinstance(item, torch.Generator) else repr(redact(item) if type(item) is str else item)


def _address(call: CopiedCall, address: ResultKey) -> str:
    index = "" if address.position is None else f"[{address.position}]"
    if address.argument is None:
        return f"returned{index}"
    position = list(call.arguments).index(address.argument)
    return f"args[{position}]{index}" if position < call.positional else f"kwargs[{address.argument!r}]{index}"


def _formula_sources(formula: Formula | None) -> list[str]:
    """Return the source of a formula and of the functions that it calls, with the formula last."""
    found: list[Callable[..., Any]] = [formula] if formula is not None else []
    for function in found:
        source = inspect.getsource(function)
        neighbours = (each for each in function.__globals__.values() if inspect.isfunction(each))
        found += [each for each in neighbours if f"{each.__name__}(" in source and each not in found]
    return [inspect.getsource(function) for function in found[::-1]]
