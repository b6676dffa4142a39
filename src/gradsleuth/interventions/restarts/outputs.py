"""Call each of the program's models in eval mode, on inputs that every start shares, and leave no trace of that."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradsleuth.capture.core import generators, module_inspection, patches
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.facts.restarts import EvalOutput
from gradsleuth.interventions import nesting
from gradsleuth.interventions.restarts import digests
from gradsleuth.interventions.restarts.variables import FoundVariables

MAX_MODELS = 8
MAX_TENSORS = 4  # Of one output.
MAX_VALUES = 256  # Of one tensor.


class _Call(NamedTuple):
    args: Any
    kwargs: Any
    autocast: tuple[str, torch.dtype] | None
    is_training: bool


class EvalCalls:
    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._calls: IdentityMap[nn.Module, _Call] = IdentityMap()

    def keep(self, module: nn.Module, args: Any, kwargs: Any, *, is_training: bool) -> None:
        """Keep the inputs of a module's first call, or of its first training call if there is one."""
        known = self._calls.get(module)
        if (known.is_training or not is_training) if known else len(self._calls) >= MAX_MODELS:
            return
        if (first := next(module.parameters(), None)) is not None:
            device = first.device.type
            is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
            autocast = (device, torch.get_autocast_dtype(device)) if is_on else None
            copied = nesting.replaced((tuple(args), kwargs), lambda tensor, *_: tensor.detach().clone())
            self._calls.set(module, _Call(copied[0], copied[1], autocast, is_training))

    def measure(self, found: FoundVariables, *, may_add: bool) -> Iterator[EvalOutput]:
        """Only the first start `may_add` inputs. They stay in a file, from which each call reads them afresh."""
        for key, module in found.modules.items():
            file = self._folder / f"inputs-{self._rank}-{digests.of_text(key)}.pt"
            call = self._calls.get(module) if may_add else None
            if call is None and not file.exists():
                continue
            errors: list[Exception] = []
            boundary = ErrorBoundary(key, lambda _, error, errors=errors: errors.append(error))  # type: ignore[misc]
            with patches.bypassed():
                output = boundary.run(_output, key, module, file, call, found)
            yield output or EvalOutput(key, obstacle=f"calling it in eval mode raised {type(errors[0]).__name__}")


def _output(key: str, module: nn.Module, file: Path, first_call: _Call | None, found: FoundVariables) -> EvalOutput:
    if first_call is not None and not file.exists():
        torch.save(tuple(first_call), draft := file.with_suffix(".draft"))
        draft.rename(file)
    call = _Call(*torch.load(file, weights_only=False))
    inside = {id(each) for each in module.modules()}
    own = [each for each in found.in_modules if id(each.owner) in inside and not isinstance(each.value, nn.Parameter)]
    device, dtype = call.autocast or ("cpu", None)
    precision = torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False)
    with _left_as_it_is(module) as changed, torch.no_grad(), precision:
        for each in module.modules():
            each.training = False  # A module's own `train` may merge or swap its weights.
        result = module(*call.args, **call.kwargs)
    tensors = [each for each in module_inspection.tensors_of(result) if each.is_floating_point()][:MAX_TENSORS]
    samples = [each for each in map(digests.sample, tensors) if each is not None]
    if not samples:
        return EvalOutput(key, obstacle="its result holds no floating-point tensor")
    kinds = {each.dtype for each in (*tensors, *module.parameters()) if each.is_floating_point()} | {
        dtype or torch.float32
    }
    numbers = torch.cat([each[:: max(len(each) // MAX_VALUES, 1)] for each in samples]).nan_to_num(0.0, 0.0, 0.0)
    carried = tuple(each.key for each in own if (id(each.owner), each.attribute) in changed)
    return EvalOutput(key, tuple(numbers.tolist()), max(torch.finfo(kind).eps for kind in kinds), carried)


@contextlib.contextmanager
def _left_as_it_is(module: nn.Module) -> Iterator[set[tuple[int, str]]]:
    """Seed the generators, and afterwards put back those and the attributes. Yield the attributes that had changed."""
    parts = [(each, dict(vars(each)), dict(each._buffers)) for each in module.modules()]
    tensors = {
        (id(each), name): (tensor, tensor.detach().clone())
        for each, attributes, buffers in parts
        for name, tensor in (attributes | buffers).items()
        if type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_inference()
    }
    devices = {torch.device("cpu"), *(each.device for each in module.parameters())}
    numpy, is_sharded = sys.modules.get("numpy.random"), any(map(module_inspection.is_sharded, module.parameters()))
    python_state, numpy_state, changed = random.getstate(), numpy and numpy.get_state(), set[tuple[int, str]]()
    try:
        with generators.restored(devices):
            torch.manual_seed(0)
            random.seed(0)
            if numpy is not None:
                numpy.seed(0)
            yield changed
    finally:
        random.setstate(python_state)
        if numpy is not None:
            numpy.set_state(numpy_state)
        for place, (tensor, before) in tensors.items():
            if digests.of_tensor(tensor) != digests.of_tensor(before) and tensor.shape == before.shape:
                changed.add(place)
                tensor.data.copy_(before)
        for each, attributes, buffers in parts:
            now = vars(each) | each._buffers
            plain = {
                name: v for name, v in attributes.items() if v is None or type(v) in (Tensor, tuple, bool, int, float)
            }
            moved = {name for name, value in (plain | buffers).items() if now.get(name) is not value}
            changed.update((id(each), name) for name in moved)
            if not is_sharded:  # FSDP keeps its own views and flags in these attributes.
                vars(each).update(plain)
                each._buffers.update(buffers)
            each.training = attributes.get("training", each.training)
