"""Summarise every operator of a forward pass, and find the operator at which two passes part."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from gradsleuth.capture.core import values
from gradsleuth.capture.core.frames import user_site
from gradsleuth.capture.tape import custom_kernels, device_names
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import KERNEL

MAX_TRACED = 60_000  # Operators of one pass that are summarised.
SAMPLED = 512  # Elements of each result that are kept.
MAX_AXIS = 1 << 16  # A longer axis counts neither samples nor positions, and is not summarised.
MAX_TARGET = 1 << 22  # Elements of a target that is kept.
_COMPARING = ("nll_loss", "mse_loss", "smooth_l1", "huber", "binary_cross", "sub", "gather", "index", "scatter")


@dataclass(eq=False)
class TracedValue:
    """One tensor of a pass. It holds a few sums and elements, and not the tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    operator: TracedOperator | None = None
    """The operator that made it. This is None for a tensor from before the pass."""
    batch: frozenset[int] = frozenset()
    """The tensors of the batch from which it is computed, by their positions."""
    from_parameters: bool = False
    from_outside: bool = False
    """It is computed only from tensors that are older than the pass, and are no part of the batch or a model."""
    requires_grad: bool = False
    """It required a gradient when an operator was given it."""
    sums: list[Tensor | None] = field(default_factory=list)
    """For each axis, two sums over each slice. They show which slices differ between two passes."""
    sample: Tensor | None = None
    scalar: Tensor | None = None
    """The tensor itself, if it is a single number."""


@dataclass(eq=False)
class TracedOperator:
    index: int
    name: str
    site: Site | None
    modules: tuple[nn.Module, ...]
    """The modules that were running, outermost first."""
    inputs: list[TracedValue]
    numbers: tuple[float, ...]
    """Its positional arguments that are Python numbers, such as an axis."""
    is_random: bool
    outputs: list[TracedValue] = field(default_factory=list)
    target: Tensor | None = None
    """The data from the batch with which it compares or indexes a prediction, if it is an operator of a loss."""


@dataclass
class _Buffer:
    """A new tensor, which a custom kernel may fill through a pointer before an operator reads it."""

    value: TracedValue
    strides: tuple[int, ...]
    size: int
    """The bytes of its storage."""
    inputs: list[TracedValue]

    def fits(self, tensor: Tensor) -> bool:
        return tensor.dtype == self.value.dtype and tensor.untyped_storage().nbytes() == self.size


Changed = Callable[[int], Tensor | None]
"""A function that gives, for an axis of a tensor, which of its slices differ between two passes."""


class OperatorTracer(TorchDispatchMode):
    def __init__(self, batch: Sequence[Tensor], state: Sequence[Tensor], running: list[nn.Module]) -> None:
        """`state` has the models' parameters and buffers, and `running` is kept up to date with the running modules."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.operators: list[TracedOperator] = []
        self.targets: list[Tensor] = []
        """The class targets that were given to PyTorch's cross entropy."""
        self.reads_old_graph = False
        """An operator was given a result from before the pass, with its graph."""
        self._running = running
        self._lists = {i: each.detach().cpu().double().sort().values for i, each in enumerate(batch) if each.ndim == 1}
        self._values, self._writers = WeakIdKeyDictionary(), dict[int, TracedValue]()
        self._buffers: dict[int, _Buffer] = {}
        for tensor in state:
            self._values[tensor] = TracedValue(tuple(tensor.shape), tensor.dtype, from_parameters=True)
        for index, tensor in enumerate(batch):
            self._values[tensor] = _summarised(
                TracedValue(tuple(tensor.shape), tensor.dtype, None, frozenset([index])), tensor
            )

    def value_of(self, tensor: Tensor) -> TracedValue:
        self._notice_kernel(tensor)
        return self._known(tensor)

    def _known(self, tensor: Tensor) -> TracedValue:
        known: TracedValue | None = self._values.get(tensor)
        return known or TracedValue(tuple(tensor.shape), tensor.dtype, from_outside=True)

    def _notice_kernel(self, tensor: Tensor) -> None:
        """If a custom kernel has filled this tensor, add an operator that computes it from its caller's tensors."""
        buffer = self._buffers.pop(_storage(tensor), None) if self._buffers and _is_plain(tensor) else None
        if buffer is None or (maker := buffer.value.operator) is None:
            return
        with values.unobserved():
            whole = tensor.as_strided(buffer.value.shape, buffer.strides, 0) if buffer.fits(tensor) else tensor
            now, then = _summarised(TracedValue(tuple(whole.shape), whole.dtype), whole).sample, buffer.value.sample
            if now is None or (then is not None and (not buffer.fits(tensor) or values.same(now, then))):
                return
            inputs = [buffer.value, *buffer.inputs]
            kernel = TracedOperator(len(self.operators), KERNEL, maker.site, maker.modules, inputs, (), False)
            value = TracedValue(tuple(whole.shape), whole.dtype, kernel)
            value.batch = frozenset[int]().union(*(each.batch for each in inputs))
            value.from_parameters = any(each.from_parameters for each in inputs)
            kernel.outputs.append(_summarised(value, whole))
        self.operators.append(kernel)
        self._writers[_storage(tensor)] = value
        if tuple(tensor.shape) == value.shape:
            self._values[tensor] = value

    def _follow_buffer(self, value: TracedValue, tensor: Tensor) -> None:
        if (nearby := custom_kernels.tensors_of_caller()) is not None:
            known = [each for each in nearby if each in self._values][: custom_kernels.MAX_INPUTS]
            inputs = [*map(self._known, known), *filter(None, (self._writers.get(_storage(each)) for each in known))]
            self._buffers[_storage(tensor)] = _Buffer(value, tensor.stride(), tensor.untyped_storage().nbytes(), inputs)

    def _from_python(self, tensor: Tensor) -> TracedValue:
        """A tensor that is made from a list may be one of the batch's own, as lengths are after `tolist()`."""
        numbers = tensor.flatten().cpu().double().sort().values
        same = (i for i, each in self._lists.items() if each.shape == numbers.shape and torch.equal(each, numbers))
        batch = frozenset(itertools.islice(same, 1))
        return TracedValue(tuple(tensor.shape), tensor.dtype, None, batch, from_outside=not batch)

    def __torch_dispatch__(self, operator: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        given = [each for each in tree_leaves((args, kwargs)) if _is_plain(each)]
        if self._buffers and not operator.is_view:
            for tensor in custom_kernels.operands(operator._opname, operator, tuple(args), kwargs or {}):
                if operator.namespace == "aten":  # A collective writes to its arguments without declaring it.
                    self._notice_kernel(tensor)
        inputs = [self._known(each) for each in given]
        for tensor, value in zip(given, inputs, strict=True):
            value.requires_grad |= tensor.requires_grad
            self.reads_old_graph |= value.from_outside and value.operator is None and tensor.grad_fn is not None
        if operator is torch.ops.aten.lift_fresh.default:
            inputs = [self._from_python(each) for each in given]
        writers = (self._writers.get(_storage(each)) for each in given)  # A write through a view changes its base.
        inputs += [each for each in writers if each is not None and each not in inputs]
        if operator is torch.ops.aten.fill_.Scalar and inputs[0].from_outside:
            inputs = inputs[1:]  # `Tensor(rows, 1)` is made unseen, and is a constant once it is filled.
        result = operator(*args, **(kwargs or {}))
        if len(self.operators) >= MAX_TRACED:
            return result
        name = device_names.of_operator(operator.overloadpacket.__name__)
        numbers = tuple(each for each in args if isinstance(each, int | float))
        is_random = torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in name
        traced = TracedOperator(
            len(self.operators), name, user_site(), tuple(self._running), inputs, numbers, is_random
        )
        self.operators.append(traced)
        if name in ("nll_loss_forward", "nll_loss2d_forward"):
            self.targets.append(args[1].detach().clone())
        if name.startswith(_COMPARING):
            data = [t for t, v in zip(given, inputs, strict=False) if v.batch and not v.from_parameters]
            is_loss = name == "scatter_" or any(each.from_parameters and each.batch for each in inputs)
            if is_loss and data and data[-1].numel() <= MAX_TARGET:
                traced.target = data[-1].detach().to("cpu", copy=True)
        is_blank = name.startswith(("empty", "new_empty"))  # Memory that nothing has written differs on every pass.
        batch = frozenset[int]().union(*(each.batch for each in inputs))
        for tensor in filter(_is_plain, tree_leaves(result)):
            value = TracedValue(tuple(tensor.shape), tensor.dtype, traced, batch)
            value.from_parameters = any(each.from_parameters for each in inputs)
            value.from_outside = bool(inputs) and all(each.from_outside for each in inputs)
            is_weight = value.from_parameters and not batch and operator.is_view
            traced.outputs.append(value if is_blank or is_weight else _summarised(value, tensor))
            self._values[tensor] = value
            if operator._schema.is_mutable:
                self._writers[_storage(tensor)] = value
            elif not operator.is_view and name != "_unsafe_view":
                self._writers.pop(_storage(tensor), None)
            if not operator.is_view:
                self._buffers.pop(_storage(tensor), None)
            if name in custom_kernels.BUFFERS and not operator._schema.is_mutable:
                self._follow_buffer(value, tensor)
        return result


def _is_plain(item: object) -> bool:
    return isinstance(item, Tensor) and values.has_plain_storage(item)


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _summarised(value: TracedValue, tensor: Tensor) -> TracedValue:
    if not tensor.numel() or tensor.is_quantized:
        return value
    value.scalar = tensor if tensor.numel() == 1 and tensor.is_floating_point() else None
    numbers = tensor.detach().abs() if tensor.is_complex() else tensor.detach()
    value.sample = _sampled(numbers).cpu().double()
    if value.batch and tensor.ndim:
        numbers = numbers.float()
        # Summing the last axis first serves all the axes before it, so a large tensor is read only twice.
        both = (numbers, numbers.abs())
        rows = torch.stack([each.nansum(-1) for each in both])
        for axis, size in enumerate(tensor.shape):
            if size > MAX_AXIS:
                value.sums.append(None)
                continue
            if axis < tensor.ndim - 1:
                sums = rows.movedim(axis + 1, 1).reshape(2, size, -1).sum(2)
            else:
                sums = torch.stack([each.nansum(list(range(axis))) for each in both] if axis else both)
            value.sums.append(sums.nan_to_num(0, 1e30, -1e30).cpu())
    return value


@functools.lru_cache(maxsize=256)
def _sampled(tensor: Tensor) -> Tensor:
    """This is `take`, which MPS lacks. A tensor that is not contiguous is not copied, since it may be expanded."""
    places = _places(tensor.numel(), tensor.device)
    if tensor.is_contiguous():
        return tensor.view(-1).index_select(0, places)
    indices = []
    for size in reversed(tensor.shape):
        indices.append(places % size)
        places = places // size
    return tensor[tuple(reversed(indices))]


def _places(count: int, device: torch.device) -> Tensor:
    """Return the elements to sample. Their step spreads them over a tensor, and lines up with none of its axes."""
    step = next(each for each in itertools.count(max(count // SAMPLED, 1)) if math.gcd(each, count) == 1)
    return (torch.arange(min(SAMPLED, count), device="cpu") * step % count).to(device)


def counterparts(
    first: list[TracedOperator], second: list[TracedOperator], *, any_shape: bool = False
) -> dict[TracedValue, TracedValue]:
    """Pair the results of two passes by their operator, line, module and shape, and then by their order."""

    def keyed(operators: list[TracedOperator]) -> dict[object, list[TracedValue]]:
        found: dict[object, list[TracedValue]] = {}
        for operator in operators:
            for place, value in enumerate(operator.outputs):
                shape = len(value.shape) if any_shape else value.shape
                key = (operator.name, operator.site, tuple(map(id, operator.modules[-1:])), place, shape)
                found.setdefault(key, []).append(value)
        return found

    others = keyed(second)
    pairs = (
        zip(group, others[key], strict=True)
        for key, group in keyed(first).items()
        if len(others.get(key, ())) == len(group)
    )
    return dict(itertools.chain.from_iterable(pairs))


def leading_to(*results: TracedValue | None, without: Iterable[TracedOperator] = ()) -> set[TracedOperator]:
    """Return the operators from whose results these values are computed, on paths `without` some of them."""
    avoided = set(without)
    found, waiting = set[TracedOperator](), [each.operator for each in results if each is not None]
    while waiting:
        operator = waiting.pop()
        if operator is not None and operator not in found and operator not in avoided:
            found.add(operator)
            waiting += [each.operator for each in operator.inputs]
    return found


def is_looked_up(index: int, traced: list[TracedOperator]) -> bool:
    """Return whether a tensor of the batch, by itself, gives the indices of an embedding."""
    return any(each.name == "embedding" and each.outputs[0].batch == {index} for each in traced)


def value_gap(first: TracedValue, second: TracedValue) -> float:
    """Return the size of the difference between two results, relative to the size of the first."""
    if first.sample is None or second.sample is None:
        return 0.0
    finite = (first.sample.abs() < 1e8) & (second.sample.abs() < 1e8)  # Larger numbers stand for masked places.
    size = max(float(first.sample[finite].norm()), float(second.sample[finite].norm()))
    return float((first.sample - second.sample)[finite].norm()) / size if size else 0.0


def changed_slices(first: TracedValue, second: TracedValue | None, tolerance: float) -> list[Tensor | None] | None:
    """Return, for each axis, which slices differ. Return None if none does."""
    if second is None or not first.sums or not second.sums:
        return None
    changed = [
        None if a is None or b is None else ((a - b).abs() > tolerance * a[1]).any(0)
        for a, b in zip(first.sums, second.sums, strict=True)
    ]
    return changed if any(each is not None and each.any() for each in changed) else None


def spreading_operator(
    output: TracedValue,
    pairs: dict[TracedValue, TracedValue],
    is_confined: Callable[[tuple[int, ...], list[Tensor | None]], bool],
    tolerance: float,
) -> TracedOperator | None:
    """Walk back from an output to the operator that took a confined change and spread it.

    Going backwards passes over stretches, such as packed sequences, whose layout cannot be read.
    """

    def has_spread(value: TracedValue) -> bool:
        changed = changed_slices(value, pairs.get(value), tolerance)
        if value.shape == () and value.batch and value in pairs:
            return value_gap(value, pairs[value]) > tolerance
        return changed is not None and not is_confined(value.shape, changed)

    operator = output.operator if has_spread(output) else None
    while operator is not None:
        earlier = [each.operator for each in operator.inputs if each.operator is not None and has_spread(each)]
        if not earlier:
            return operator
        operator = min(earlier, key=lambda each: each.index)
    return None
