"""An operator call whose tensors have been copied, so that it can be run again with one thing changed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsleuth.capture.core import readings
from gradsleuth.capture.core.readings import Readout
from gradsleuth.facts.kernels import KernelMismatch, Symptom
from gradsleuth.probes import asserts
from gradsleuth.probes.kernels import host_tensors
from gradsleuth.probes.kernels.host_tensors import FLOATS, HOST, HostTensor
from gradsleuth.probes.kernels.operators import Traits

Formula = Callable[..., Any]
"""A formula computes an operator's result in another way. It takes the operator and then the operator's arguments."""

# A kernel, a decomposition or the user's code raises one of these for an unsupported dtype, device or argument.
REFUSALS = (RuntimeError, TypeError, ValueError, IndexError, KeyError, AttributeError, AssertionError, ArithmeticError)


class ResultKey(NamedTuple):
    """The location of a result: the argument that receives it, or the return value if `argument` is None."""

    argument: str | None
    position: int | None

    def __str__(self) -> str:
        if self.argument is not None:
            return "the destination" if self.argument in ("self", "out") else self.argument
        return "the result" if self.position is None else f"output {self.position + 1}"


Results = dict[ResultKey, Tensor]


@dataclass(frozen=True, eq=False)
class CopiedCall:
    operator: Any
    traits: Traits
    arguments: Mapping[str, Any]
    """The arguments are keyed by name, and each tensor is replaced by a `HostTensor`."""
    positional: int  # This many of the arguments are passed by position.
    shrunk: bool = False  # The tensors are only slices of the real call's tensors.

    @property
    def tensors(self) -> list[HostTensor]:
        return [item for _, item in items_of(self.arguments) if isinstance(item, HostTensor)]

    @property
    def devices(self) -> list[torch.device]:
        """Return the devices of the inputs and then of the result. A CPU scalar is ignored beside other tensors."""
        tensors = [each for each in self.tensors if each.values.ndim or each.device != HOST] or self.tensors
        devices = [each.device for each in (tensors[::-1] if self.traits.name == "copy_" else tensors)]
        devices += [item for item in self.arguments.values() if isinstance(item, torch.device)]
        return list({(device.type, device.index or 0): device for device in devices}.values()) or [HOST]

    @property
    def dtype(self) -> torch.dtype:
        """Return the least precise dtype that the call computes with."""
        dtypes = [each.values.dtype for each in self.tensors]
        dtypes += [item for item in self.arguments.values() if isinstance(item, torch.dtype)]
        floats = [dtype for dtype in dtypes if dtype in FLOATS]
        return max(floats, key=lambda dtype: torch.finfo(dtype).eps) if floats else next(iter(dtypes), torch.float32)

    @property
    def sums_in_half(self) -> bool:
        return self.traits.sums and self.dtype in FLOATS and self.dtype.itemsize == 2

    def before(self) -> Results:
        """Return the values that the call's destinations hold before it runs."""
        return {address: each.values for address, each in _written(self.traits, self.arguments, HostTensor)}

    def replaced(self, /, **arguments: Any) -> CopiedCall:
        return dataclasses.replace(self, arguments={**self.arguments, **arguments})

    def varied(self, change: Callable[[HostTensor], HostTensor]) -> CopiedCall:
        return self.replaced(**map_items(lambda _, x: change(x) if isinstance(x, HostTensor) else x, self.arguments))

    def contiguous(self, names: Collection[str] | None = None) -> CopiedCall:
        return self.varied(lambda each: each.contiguous() if names is None or each.original.name in names else each)

    def on_host(self) -> CopiedCall:
        moved = self.varied(lambda each: dataclasses.replace(each, device=HOST))
        return moved.replaced(**{name: HOST for name, item in self.arguments.items() if isinstance(item, torch.device)})

    def widened(self, dtype: torch.dtype) -> CopiedCall:
        def is_narrower(other: object) -> bool:
            return isinstance(other, torch.dtype) and other in FLOATS and other.itemsize < dtype.itemsize

        wide = self.varied(lambda x: x.with_values(x.values.to(dtype)) if is_narrower(x.values.dtype) else x)
        options: dict[str, Any] = {name: dtype for name, item in self.arguments.items() if is_narrower(item)}
        return wide.replaced(**options, **({"half_to_float": False} if "half_to_float" in self.arguments else {}))

    def make(self) -> dict[str, Any]:
        """Return the arguments with fresh tensors."""
        return map_items(lambda _, item: item.make() if isinstance(item, HostTensor) else item, self.arguments)

    def split(self, given: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Split the given arguments into positional and keyword arguments."""
        pairs = list(given.items())
        return [value for _, value in pairs[: self.positional]], dict(pairs[self.positional :])

    def run(self, formula: Formula | None = None) -> Results | None:
        """Run the operator, or `formula`, on fresh tensors. Return None if it rejects them or memory runs out."""
        may_assert = self.traits.builtin and (formula is not None or not asserts.takes_any_values(self.operator))
        if may_assert and self.devices != [HOST] and self.on_host().run(formula) is None:
            return None
        try:
            given = self.make()
            args, kwargs = self.split(given)
            returned = self.operator(*args, **kwargs) if formula is None else formula(self.operator, *args, **kwargs)
            return read_results(self.traits, given, returned, fresh=True).get()
        except (*REFUSALS, MemoryError):
            return None

    def mismatch(
        self, result: str, symptom: Symptom, wrong: Tensor, worst: tuple[float, float], reference: str, *, proved: bool
    ) -> KernelMismatch:
        """Describe a wrong result. `wrong` is a mask, and `worst` holds one wrong value and its expected value."""
        call = (self.traits.name, host_tensors.dtype_name(self.dtype), tuple(map(str, self.devices)))
        return KernelMismatch(*call, result, symptom, int(wrong.sum()), wrong.numel(), *worst, reference, proved)


def read_results(traits: Traits, arguments: Mapping[str, Any], returned: Any, *, fresh: bool) -> Readout[Results]:
    """Read CPU copies of a call's results. With `fresh`, the tensors are the audit's and may need no copy."""
    found = dict(result_tensors(traits, arguments, returned))
    if arguments.get("non_blocking") and any(tensor.is_cpu for tensor in found.values()):
        devices = {item.device for _, item in items_of(arguments) if isinstance(item, Tensor)}
        readings.on_host(*(torch.zeros(1, device=device) for device in devices))  # This waits for the download.
    fresh = fresh and traits.builtin  # An extension may write to its result again.
    copies = [
        each if fresh and host_tensors.is_host_copy(each) else host_tensors.begin_read(each) for each in found.values()
    ]
    addresses = list(found)
    return Readout(lambda *tensors: dict(zip(addresses, tensors, strict=True)), *copies)


def result_tensors(traits: Traits, arguments: Mapping[str, Any], returned: Any) -> Iterator[tuple[ResultKey, Tensor]]:
    several = isinstance(returned, list | tuple)
    for position, item in enumerate((list(returned) if several else [returned])[: traits.results]):
        if isinstance(item, Tensor) and host_tensors.can_copy(item):
            yield ResultKey(None, position if several else None), item
    yield from _written(traits, arguments, Tensor)


def _written(traits: Traits, arguments: Mapping[str, Any], kind: type) -> Iterator[tuple[ResultKey, Any]]:
    for name in traits.written:
        value = arguments.get(name)
        if isinstance(value, kind):
            yield ResultKey(name, None), value
        elif isinstance(value, list | tuple):
            yield from ((ResultKey(name, position), item) for position, item in enumerate(value))


def by_name(traits: Traits, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {**dict(zip(traits.arguments, args, strict=False)), **kwargs}


def items_of(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each argument. The items of a list are yielded one by one."""
    for name, value in arguments.items():
        if type(value) in (list, tuple):
            yield from ((name, item) for item in value)
        else:
            yield name, value


def map_items(function: Callable[[str, Any], Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    def convert(name: str, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(function(name, item) for item in value)
        return function(name, value)

    return {name: convert(name, value) for name, value in arguments.items()}
