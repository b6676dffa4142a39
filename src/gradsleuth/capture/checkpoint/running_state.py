"""Follow the tensors of a model, other than parameters, that training changes and an evaluation depends on."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeGuard

from torch import Tensor, nn

from gradsleuth.capture.checkpoint import contents
from gradsleuth.capture.checkpoint.contents import Contents, digests, memory_of, read_digest
from gradsleuth.capture.checkpoint.reads import tensors_read
from gradsleuth.capture.checkpoint.weights import TrainedWeights
from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.core import module_inspection, values
from gradsleuth.capture.core.frames import user_site
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import Patches
from gradsleuth.capture.core.readings import Readout
from gradsleuth.capture.model.models import Models
from gradsleuth.facts.checkpoints import RunningState, WrapperPickled
from gradsleuth.facts.tape import Operator

MAX_FOLLOWED = 512  # At most this many tensors are followed. A deep convolutional network has a few hundred.
MAX_EVALUATIONS = 2  # This many calls of an evaluation are examined, so that a value set for each call shows as such.

_NORMALISERS = {
    "stable_baselines3.common.vec_env.vec_normalize": "VecNormalize",
    "gymnasium.wrappers.stateful_observation": "NormalizeObservation",
    "gymnasium.wrappers.vector.stateful_observation": "NormalizeObservation",
}


@dataclass(eq=False)
class _Followed:
    fact: RunningState
    layer: weakref.ref[nn.Module]
    attribute: str
    shape: tuple[int, ...]
    first: Readout[Tensor | None]
    evaluations: int = 0
    evaluated: tuple[int, int | None, Tensor | None] | None = None
    """The step, its memory and its digest as the latest evaluation began."""

    def get(self) -> Tensor | None:
        layer = self.layer()
        tensor = None if layer is None else layer._buffers.get(self.attribute, vars(layer).get(self.attribute))
        return tensor if _is_state(tensor) and tensor.shape == self.shape else None


class RunningStates:
    """Call every method but `install` inside `values.unobserved`."""

    def __init__(self, bus: EventBus, models: Models, weights: TrainedWeights) -> None:
        self._bus, self._models, self._weights = bus, models, weights
        self._followed: list[_Followed] = []
        self._seen: IdentityMap[nn.Module, bool] = IdentityMap()
        self._wrappers: IdentityMap[Any, RunningState] = IdentityMap()
        self._unchanged_on = -1
        """The latest step on which an evaluation began and there was nothing to examine."""
        self.evaluating: dict[int | None, _Followed] = {}
        """The tensors that the model call in progress may read, by their memory."""

    def install(self, patches: Patches) -> None:
        def patch(module: ModuleType) -> None:
            name = _NORMALISERS[module.__name__]
            kind = vars(module)[name]

            def built(args: list[Any], _: dict[str, Any]) -> None:
                self._wrappers.set(args[0], RunningState(name, "a wrapper", user_site(), is_read=True))

            patches.observe_method(kind, "__init__", built)
            if "__getstate__" in vars(kind):
                patches.observe_method(kind, "__getstate__", lambda args, kwargs: self._bus.publish(WrapperPickled()))

        for name in _NORMALISERS:
            patches.once_imported(name, patch)

    def note_model(self, top: nn.Module) -> None:
        """Begin to follow a model after its first pass, by which time it has filled any cache."""
        self._followed = [each for each in self._followed if each.layer() is not None]
        layers = [layer for _, layer in module_inspection.tree(top) if not self._seen.get(layer)]
        found = [(layer, *entry) for layer in layers for entry in _state_of(layer)]
        found = found[: MAX_FOLLOWED - len(self._followed)]
        for layer in layers:
            self._seen.set(layer, True)
        for layer, name, tensor, kind in found:
            fact = RunningState(f"{self._models.name_of(layer)}.{name}", kind, None)
            fact.is_read = True if name in layer._buffers.keys() - layer._non_persistent_buffers_set else None
            self._followed.append(_Followed(fact, weakref.ref(layer), name, tuple(tensor.shape), read_digest(tensor)))

    def begin_evaluation(self, step: int, rows: int) -> bool:
        """Return whether the operators of the model call that is beginning have to be seen."""
        if step == self._unchanged_on:
            return False
        unsure = [
            e for e in self._followed if e.evaluations < MAX_EVALUATIONS and (e.evaluations or not e.fact.is_read)
        ]
        for each in unsure:
            each.evaluations += 1
        for each, tensor, digest in self._changed(unsure):
            was_step, _, was = each.evaluated or (-1, None, None)
            if (was_step == step and contents.has_changed(was, digest)) or each.shape[:1] == (rows,):
                each.fact.is_read, each.evaluations = False, MAX_EVALUATIONS  # It is an input, or belongs to a batch.
            else:
                each.evaluated, self.evaluating[memory_of(tensor)] = (step, memory_of(tensor), digest), each
        for each in unsure:  # One that has not changed yet may change before a later evaluation.
            each.evaluations -= each.evaluated is None and each.fact.is_read is None
        self._unchanged_on = -1 if self.evaluating else step
        return any(not each.fact.is_read for each in self.evaluating.values())

    def inspect(self, entry: Operator, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for tensor in tensors_read(entry, operator, args, kwargs):
            each = self.evaluating.get(memory_of(tensor))
            if each is not None and not each.fact.is_read:
                each.fact.is_read, each.fact.read_at = True, entry.site

    def end_evaluation(self) -> None:
        """Rule out what the call has changed, such as a recurrent state or an activation that is kept for display."""
        evaluating, self.evaluating = self.evaluating, {}
        now = {each: (memory_of(tensor), digest) for each, tensor, digest in self._changed(list(evaluating.values()))}
        for each in evaluating.values():
            memory, digest = now.get(each, (None, None))
            if each.evaluated is None or memory != each.evaluated[1] or contents.has_changed(each.evaluated[2], digest):
                each.fact.is_read, each.evaluations = False, MAX_EVALUATIONS
            each.fact.is_read = bool(each.fact.is_read)

    def held_by(self, found: Contents, other_sizes: list[int]) -> dict[RunningState, bool]:
        """Return whether a save holds each state that has changed. Any unmatched tensor of the same size counts."""
        saved, sizes, held = {memory_of(tensor) for tensor in found.tensors}, set(other_sizes), {}
        for each, tensor, now in self._changed([each for each in self._followed if each.fact.is_read is not False]):
            # `numpy()` fixes the size of a storage, and the array may be saved in a way that we do not see.
            is_exported = not tensor.untyped_storage().resizable()
            is_number = now is not None and now.numel() == 1 and now.item() in found.numbers
            held[each.fact] = memory_of(tensor) in saved or tensor.numel() in sizes or is_exported or is_number
            if not (held[each.fact] or each.fact.beside) and (layer := each.layer()) is not None:
                each.fact.beside = tuple(self._weights.trained_in((self._models.ancestors(layer) or [layer])[0]))
                each.fact.made_at = module_inspection.assignment(layer, each.attribute)
            if not (held[each.fact] or each.fact.beside):
                del held[each.fact]
        for wrapper, fact in self._wrappers.items():
            statistics = vars(wrapper).get("obs_rms")
            for one in list(statistics.values())[:1] if type(statistics) is dict else filter(None, [statistics]):
                if vars(one).get("count", 0) > 1:
                    held[fact] = vars(one)["mean"].size in found.arrays
        return held

    def _changed(self, group: list[_Followed]) -> list[tuple[_Followed, Tensor, Tensor | None]]:
        alive = [(each, tensor) for each in group if (tensor := each.get()) is not None]
        read = zip(alive, digests([tensor for _, tensor in alive]), strict=True)
        return [(each, tensor, now) for (each, tensor), now in read if _has_moved(each.first.get(), now, tensor)]


def _has_moved(first: Tensor | None, now: Tensor | None, tensor: Tensor) -> bool:
    """Converting the model to another dtype is not a change."""
    return first is not None and now is not None and contents.has_changed(first.to(tensor.dtype).float(), now)


def _state_of(layer: nn.Module) -> Iterator[tuple[str, Tensor, str]]:
    """Yield the tensors that `state_dict` leaves out, and the statistics of PyTorch's own normalisation layers."""
    for name, tensor in (*layer._buffers.items(), *vars(layer).items()):
        if not _is_state(tensor):
            continue
        if name not in layer._buffers:
            yield name, tensor, "a plain attribute"
        elif name in layer._non_persistent_buffers_set:
            yield name, tensor, "a buffer with persistent=False"
        elif name == "running_var" and isinstance(layer, nn.modules.batchnorm._NormBase):
            yield name, tensor, "a buffer"


def _is_state(value: Any) -> TypeGuard[Tensor]:
    is_plain = type(value) is Tensor and values.has_plain_storage(value)
    return is_plain and value.is_floating_point() and not value.requires_grad and value.numel() > 0
