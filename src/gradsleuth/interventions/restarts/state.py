"""Take the state of a running program as digests, and load a program's files into its model where it never does."""

from __future__ import annotations

import importlib
import itertools
import sys
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gradsleuth.capture.core import module_inspection, patches, values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.facts.restarts import ProgramState, StateItem, StateKind
from gradsleuth.interventions.origins import Origins
from gradsleuth.interventions.restarts import digests, variables
from gradsleuth.interventions.restarts.optimizers import OptimizerStates
from gradsleuth.interventions.restarts.outputs import EvalCalls
from gradsleuth.interventions.restarts.variables import FoundVariables, NamedValue

KEPT_VALUES = 8  # Of each tensor, to tell rounding from a real difference.
MIN_CORRELATION = 0.8  # An average of a weight is this much like it. Gradients, moments and statistics are not.
MIN_ELEMENTS = 16  # Shorter tensors can be correlated by chance.
MAX_CANDIDATES = 64  # A tensor is compared with this many weights of its shape.


class StateReader:
    def __init__(self, optimizers: OptimizerStates, origins: Origins, known: Iterable[str]) -> None:
        self._optimizers, self._origins, self._known = optimizers, origins, set(known)
        self.shapes: set[tuple[int, ...]] = set()
        """The shapes of the trained parameters."""
        self.is_sharded = False

    def take(self, clock: tuple[int, int], outputs: EvalCalls | None, saved: int, *, is_first: bool) -> ProgramState:
        """`saved` is the `id` of the latest container that was saved, which is left out."""
        found, trained = self._find(saved)
        weights = [each.value for each in found.in_modules if id(each.value) in trained]
        self.shapes |= {tuple(each.shape) for each in weights}
        items = [*self._describe(found, trained), *self._optimizers.items(found.names)]
        measured = () if outputs is None else tuple(outputs.measure(found, may_add=is_first))
        _reshard(found.modules.values())
        return ProgramState(
            *clock, tuple(items), measured, digests.of_random_state(), self.is_sharded, tuple(found.modules)
        )

    def _find(self, saved: int) -> tuple[FoundVariables, set[int]]:
        trained = self._optimizers.refresh()
        found = variables.find(sys._getframe(), self._known, trained, saved)
        if _reshard(found.modules.values()):
            found = variables.find(sys._getframe(), self._known, trained, saved)
        tensors = [each.value for each in (*found.in_modules, *found.loose) if isinstance(each.value, Tensor)]
        self.is_sharded |= any(map(module_inspection.is_sharded, tensors))
        self._known |= found.modules.keys()
        return found, trained or {id(each) for each in tensors if each.requires_grad and each.is_leaf}

    def _describe(self, found: FoundVariables, trained: set[int]) -> Iterator[StateItem]:
        every = [*((each, True) for each in found.in_modules), *((each, False) for each in found.loose)]
        samples: dict[tuple[int, ...], list[Tensor]] = {}
        claimed: set[int] = set()
        for each, in_module in sorted(every, key=lambda pair: id(pair[0].value) not in trained):
            value = each.value
            site = self._origins.site_of(each.owner) if in_module and isinstance(each.owner, nn.Module) else None
            site = (each.owner is not None and module_inspection.assignment(each.owner, each.attribute)) or site
            if not hasattr(value, "shape") or (not isinstance(value, Tensor) and not value.shape):
                number = (
                    None if value is None or isinstance(value, dict | list) else values.number(value, anywhere=True)
                )
                kind = StateKind.OTHER if number is None else StateKind.NUMBER
                numbers = () if number is None else (number,)
                digest = digests.of_text(number) if numbers else 0
                yield StateItem(
                    kind, each.key, each.name, digest, each.holder, numbers, False, site, type(value).__name__
                )
                continue
            sample = digests.sample(value)
            address = value.data_ptr() if isinstance(value, Tensor) and values.has_plain_storage(value) else id(value)
            if sample is None or address in claimed:
                continue
            claimed.add(address)
            if id(value) in trained and value.requires_grad:
                kind = StateKind.WEIGHT
                samples.setdefault(tuple(value.shape), []).append(sample)
            elif isinstance(value, nn.Parameter) or _is_near(sample, samples.get(tuple(value.shape), [])):
                kind = StateKind.UNTRAINED
            else:
                kind = StateKind.BUFFER if in_module else StateKind.OTHER
            kept = tuple(sample[:: max(len(sample) // KEPT_VALUES, 1)].nan_to_num(0.0, 0.0, 0.0).tolist())
            is_16_bit = any(torch.equal(sample, sample.to(small).double()) for small in (torch.half, torch.bfloat16))
            yield StateItem(kind, each.key, each.name, digests.of_sample(sample), each.holder, kept, is_16_bit, site)

    def load(self, files: Iterable[str], live: ProgramState) -> bool:
        """Give each tensor of the modules the value that it had when it was saved, if any of the files has that.

        Tensors are matched by value, so this works whatever the program calls them in its files. Return whether a
        trained weight was among them.
        """
        found, _ = self._find(0)
        own = {each.key: each for each in found.in_modules if isinstance(each.value, Tensor)}
        wanted: dict[int, list[StateItem]] = {}
        for item in (each for each in live.items if each.key in own):
            wanted.setdefault(item.digest, []).append(item)
        loaded: list[StateItem] = []
        for file in files:
            # A file that cannot be read holds nothing for the model, and the caller reports that.
            with patches.bypassed():
                content = ErrorBoundary(file, lambda *_: None).run(_read, file)
            for tensor in tensors_in(content):
                loaded += [item for item in wanted.get(digests.of_tensor(tensor), ()) if _put(own[item.key], tensor)]
        return any(item.kind is StateKind.WEIGHT for item in loaded)


def _put(target: NamedValue, tensor: Tensor) -> bool:
    if fits := target.value.shape == tensor.shape:
        target.value.data.copy_(tensor)
    return bool(fits)


def _read(file: str) -> object:
    if file.endswith(".safetensors"):
        return importlib.import_module("safetensors.torch").load_file(file)
    return torch.load(file, "cpu", weights_only=False, mmap=True) if zipfile.is_zipfile(file) else None


def tensors_in(checkpoint: object) -> Iterator[Tensor]:
    """Yield the tensors in nested containers, and in the attributes of modules and other objects."""
    pending, seen = [checkpoint], set[int]()
    while pending and len(seen) < variables.MAX_OBJECTS:
        value: Any = pending.pop()
        if isinstance(value, Tensor):
            yield value
        elif id(value) not in seen and (isinstance(value, nn.Module) or not callable(value)):
            seen.add(id(value))
            parts = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
            pending += itertools.islice(parts.values() if isinstance(parts, dict) else parts, variables.MAX_ITEMS)


def _is_near(sample: Tensor, weights: list[Tensor]) -> bool:
    if len(sample) < MIN_ELEMENTS or not sample.std():
        return False
    centred = (each - each.mean() for each in weights[:MAX_CANDIDATES] if len(each) == len(sample))
    return any(torch.cosine_similarity(sample - sample.mean(), each, dim=0) > MIN_CORRELATION for each in centred)


def _reshard(modules: Iterable[Any]) -> bool:
    """FSDP2 keeps the outermost weights gathered after an evaluation, so their digests would depend on that."""
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    sharded = [each for each in modules if isinstance(each, fsdp)]
    for each in sharded:
        each.reshard()
    return bool(sharded)
