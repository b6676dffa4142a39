"""Match the tensors of a save with the parameters that are in training, by memory, by values, or else by size."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gradsleuth._weak import WeakKeyDictionary
from gradsleuth.capture.checkpoint import contents
from gradsleuth.capture.checkpoint.contents import Contents, digests, memory_of, read_digest, value_keys
from gradsleuth.capture.core import module_inspection
from gradsleuth.capture.core.readings import Readout
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.registry import MAX_WEIGHTS, ParameterRegistry, TrackedParameter
from gradsleuth.facts.checkpoints import Saved, StatePart
from gradsleuth.facts.subjects import Parameter

MAX_GROWTH = 10.0  # Weights that move this many times their initial norm have diverged, so any copy looks untrained.
MIN_ELEMENTS = 8  # A tensor with fewer elements may be near another by chance.


@dataclass
class _Live:
    parameter: Parameter
    tensor: Tensor
    is_trained: bool
    initial: Tensor | None
    now: Tensor | None = None

    @property
    def sizes(self) -> list[int]:
        """The sizes of the tensors that stand for it in a `state_dict`, which are whole even if it is sharded."""
        return [math.prod(part.shape) for part in self.parameter.as_written()]


class TrainedWeights:
    """Call every method inside `values.unobserved`."""

    def __init__(self, registry: ParameterRegistry, models: Models) -> None:
        self._registry, self._models = registry, models
        self._initial: WeakKeyDictionary[Parameter, Readout[Tensor | None] | None] = WeakKeyDictionary()
        """The digest of each parameter of a trained model, from before its first update."""

    def note_new(self) -> list[nn.Module]:
        """Take the digests of parameters that have begun to train and of those beside them, and return their models."""
        new = [tracked for tracked in self._registry.in_training() if tracked.parameter not in self._initial]
        tops = self._tops(new)
        group = {t: tensor for t, tensor in self._with_siblings(new, tops) if t.parameter not in self._initial}
        self._initial.update(dict.fromkeys(tracked.parameter for tracked in group))
        whole = [(t, tensor) for t, tensor in group.items() if not module_inspection.is_sharded(tensor)]
        whole = whole[: max(2 * MAX_WEIGHTS - len(self._initial) + len(group), 0)]
        self._initial.update({tracked.parameter: read_digest(tensor) for tracked, tensor in whole})
        return tops

    def trained_in(self, module: nn.Module) -> list[Parameter]:
        found = map(self._registry.find, module_inspection.parameters(module))
        return [each.parameter for each in found if each is not None and _is_trained(each)]

    def memory(self) -> set[int | None]:
        tensors = (tracked.get() for tracked in self._registry.in_training() if _is_trained(tracked))
        return {memory_of(tensor) for tensor in tensors if tensor is not None} - {None}

    def match(self, found: Contents, fact: Saved, taken: Sequence[nn.Module]) -> list[int]:
        """Fill in what `fact` says about parameters, and return the sizes of the tensors that are none of them.

        `taken` are the modules whose `state_dict()` has been called since the latest update.
        """
        live, tops = self._live()
        fact.trained = [each.parameter for each in live if each.is_trained]
        saved = {memory_of(tensor) for tensor in found.tensors} - {None}
        shared = [each for each in live if memory_of(each.tensor) in saved]
        self._read([each for each in shared if not each.is_trained])
        # A frozen parameter that has changed is an average, or has had an adapter merged into it.
        shared = [each for each in shared if each.is_trained or not contents.has_changed(each.initial, each.now)]
        for each in shared:
            (fact.held if each.is_trained else fact.frozen).add(each.parameter)
        buffers = (b for top in tops for _, layer in module_inspection.tree(top) for b in layer._buffers.values())
        known = {memory_of(t) for t in (*(each.tensor for each in shared), *buffers) if t is not None} - {None}
        rest = self._match_values([t for t in found.tensors if memory_of(t) not in known], live, fact)
        # The state of a random generator is a vector of integers.
        sizes = [t.numel() for t, _ in rest if t.is_floating_point() or t.is_complex() or t.dim() > 1] + found.arrays
        present = set(sizes)
        absent = (each for each in live if each.is_trained and each.parameter not in fact.held)
        alike = [each for each in absent if present.issuperset(each.sizes)]
        paired = {size for each in alike for size in each.sizes}
        fact.alike = {each.parameter for each in alike}
        fact.other_elements = sum(size for size in sizes if size not in paired)
        fact.progress = _progress(rest, live)
        shapes = {tuple(tensor.shape) for tensor, _ in rest if tensor.dim() > 1}
        if fact.held or any(part.shape in shapes for each in alike for part in each.parameter.as_written()):
            fact.parts.add(StatePart.WEIGHTS)
            fact.adapter_of = self._adapter_of(fact, [*taken, *tops])
        return sizes

    def progress_of(self, parameters: list[Parameter]) -> dict[Parameter, float]:
        """Return how far untrained parameters are from the initial values of the trained ones that they resemble."""
        live, wanted = self._live()[0], set(parameters)
        tensors = [tensor for tensor, tracked in self._registry.alive() if tracked.parameter in wanted]
        return _progress(self._match_values(tensors, live, Saved(None, None, 0, set(), False, True)), live)

    def _match_values(
        self, tensors: list[Tensor], live: list[_Live], fact: Saved
    ) -> list[tuple[Tensor, Tensor | None]]:
        """Note the tensors that are copies of present or initial values, and return the others with their digests."""
        sizes = {tensor.numel() for tensor in tensors}
        candidates = [each for each in live if each.initial is not None and each.tensor.numel() in sizes]
        self._read(candidates)
        sizes = {each.tensor.numel() for each in candidates}
        compared = [tensor for tensor in tensors if tensor.numel() in sizes][: 2 * MAX_WEIGHTS]
        taken = dict(zip(map(id, compared), digests(compared), strict=True))
        dtypes = {tensor.dtype for tensor in compared if tensor.dtype in (torch.float16, torch.bfloat16)}
        initial: dict[int, list[_Live]] = defaultdict(list)
        present: dict[int, list[_Live]] = defaultdict(list)
        for each in candidates:
            is_merged = not each.is_trained and contents.has_changed(each.initial, each.now)
            for table, digest in ((initial, each.initial), (present, None if is_merged else each.now)):
                for key in value_keys(each.tensor.numel(), digest, {torch.float32, *dtypes}):
                    table[key].append(each)
        rest = []
        for tensor in tensors:
            digest = taken.get(id(tensor))
            key = next(iter(value_keys(tensor.numel(), digest, [torch.float32])), 0)
            if key in present:
                for each in present[key]:
                    (fact.held if each.is_trained else fact.frozen).add(each.parameter)
            elif key in initial and digest is not None:
                fact.initial.update(e.parameter for e in initial[key] if not contents.is_constant(digest))
            else:
                rest.append((tensor, digest))
        return rest

    def _adapter_of(self, fact: Saved, modules: list[nn.Module]) -> set[Parameter]:
        """Return the parameters of the first module that holds what is saved, if frozen ones lie among the saved."""
        saved = fact.held | fact.alike
        for module in modules:
            named = {n: self._registry.track(t).parameter for n, t in module_inspection.named_parameters(module)}
            if saved <= set(named.values()):
                paths = [name.split(".")[:-1] for name, parameter in named.items() if parameter in saved]
                common = "".join(f"{first}." for first, *_ in _while_equal(paths))
                left_out = set(named.values()) - fact.frozen - set(fact.trained)
                is_adapter = any(name.startswith(common) and each in left_out for name, each in named.items())
                return set(named.values()) if is_adapter else set()
        return set()

    def _live(self) -> tuple[list[_Live], list[nn.Module]]:
        training = self._registry.in_training()
        tops = self._tops(training)
        group = dict(self._with_siblings(training, tops))
        self._models.describe(group)
        initial = {t: reading.get() for t in group if (reading := self._initial.get(t.parameter)) is not None}
        return [_Live(t.parameter, x, _is_trained(t), initial.get(t)) for t, x in group.items()], tops

    def _read(self, group: list[_Live]) -> None:
        unread = [each for each in group if each.now is None and each.initial is not None]
        for each, digest in zip(unread, digests([each.tensor for each in unread]), strict=True):
            each.now = digest

    def _tops(self, group: Iterable[TrackedParameter]) -> list[nn.Module]:
        tops: dict[int, nn.Module] = {}
        within: set[int] = set()
        for owner in (tracked.owner() for tracked in group if tracked.owner is not None):
            if owner is not None and id(owner) not in within:
                top = (self._models.ancestors(owner) or [owner])[-1]
                tops[id(top)] = top
                within.update(id(layer) for _, layer in module_inspection.tree(top))
        return list(tops.values())

    def _with_siblings(
        self, group: list[TrackedParameter], tops: list[nn.Module]
    ) -> list[tuple[TrackedParameter, Tensor]]:
        siblings = (self._registry.track(tensor) for top in tops for tensor in module_inspection.parameters(top))
        pairs = ((tracked, tracked.get()) for tracked in (*group, *siblings))
        return [(t, tensor) for t, tensor in pairs if tensor is not None and not nn.parameter.is_lazy(tensor)]


def _is_trained(tracked: TrackedParameter) -> bool:
    """A parameter that has moved is still trained after the program has frozen it, or has dropped its optimizer."""
    tensor, optimizers = tracked.get(), tracked.parameter.optimizers
    return tracked.weights.ever_moved or (tensor is not None and tensor.requires_grad and bool(optimizers))


def _while_equal(paths: list[list[str]]) -> Iterable[tuple[str, ...]]:
    for parts in zip(*paths, strict=False):
        if len(set(parts)) > 1:
            return
        yield parts


def _progress(copies: list[tuple[Tensor, Tensor | None]], live: list[_Live]) -> dict[Parameter, float]:
    """For each trained parameter, measure the tensor of its shape that is nearest to its initial values."""
    by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
    for tensor, digest in copies:
        if digest is not None and len(digest) >= MIN_ELEMENTS:
            by_shape[tensor.shape].append(digest)
    stacked = {shape: torch.stack(group) for shape, group in by_shape.items()}
    found = {}
    for each in live:
        others = stacked.get(each.tensor.shape)
        if others is None or not each.is_trained or each.initial is None or each.now is None:
            continue
        if others.shape[1] != len(each.initial) or contents.is_constant(each.initial):
            continue
        moved = float(torch.dist(each.now, each.initial))
        if 0 < moved < MAX_GROWTH * float(each.initial.norm()):
            found[each.parameter] = float((others - each.initial).norm(dim=1).min()) / moved
    return found
