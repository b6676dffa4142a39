"""Train and eval mode: which layers it matters to, and which line put each in its mode."""

from __future__ import annotations

import itertools
import sys
import weakref
from dataclasses import dataclass
from typing import Any

from torch import nn

from gradsleuth.capture.control.call_cache import CallCache
from gradsleuth.capture.core import module_inspection
from gradsleuth.capture.core.frames import Author, caller, user_site
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.internals import BATCH_NORMS, DROPOUTS
from gradsleuth.capture.core.patches import Enter, Leave, Patches, argument
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.model.models import Models
from gradsleuth.facts.batches import LayerMode
from gradsleuth.facts.subjects import Site

MAX_LAYERS = 16  # Followed in one model, evenly spread.


@dataclass(slots=True)
class _Switch:
    order: int
    training: bool
    site: Site | None
    by_library: bool
    step: int
    evaluated_at: tuple[Site, ...] | None = None


@dataclass(slots=True)
class ModeSensitiveLayer:
    name: str
    dropout: bool
    lineage: list[weakref.ref[nn.Module]]
    """Itself, then its ancestors."""
    nearest: weakref.ref[nn.Module]
    """The layer whose parameters tell whether this part of the model is trained."""


class Modes:
    def __init__(self, clock: StepClock, cache: CallCache, models: Models) -> None:
        self.evaluations = 0
        """Model calls so far that led to no backward pass."""
        self._clock, self._cache, self._models = clock, cache, models
        self._switches: IdentityMap[nn.Module, _Switch] = IdentityMap()
        self._order = itertools.count()
        self._switching = False

    def install(self, patches: Patches, on_eval: Enter) -> None:
        def leave(_: object) -> None:
            self._switching = False

        def enter(args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
            if self._switching or not self._clock.on_training_thread():
                return None
            self._switching = True
            self._cache.clear()
            training = argument(args, kwargs, 1, "mode") is not False
            by_library = caller(sys._getframe(1), past=("train", "eval")) is Author.PACKAGE
            earlier = self._switches.get(args[0])
            # A library that evaluates a model which is in eval mode already is not why it is so.
            if (
                training
                or not by_library
                or earlier is None
                or earlier.training
                or module_inspection.is_training(args[0])
            ):
                switch = _Switch(next(self._order), training, user_site(), by_library, self._clock.step)
                self._switches.set(args[0], switch)
            if not training:
                on_eval(args, kwargs)
            return leave

        patches.observe(nn.Module, "train", enter)

    def note_evaluation(self, root: ModeSensitiveLayer, stack: tuple[Site, ...]) -> None:
        self.evaluations += 1
        for link in root.lineage:
            switch = self._switches.get(module) if (module := link()) is not None else None
            if switch is not None and switch.evaluated_at is None:
                switch.evaluated_at = stack

    def survey(self, root: nn.Module) -> list[ModeSensitiveLayer]:
        """The root itself, then the layers below it that have two modes."""
        layers = dict(module_inspection.tree(root))
        above = [weakref.ref(module) for module in self._models.ancestors(root)]
        found, nearest = [], root
        for path, layer in layers.items():
            if any(tensor is not None for tensor in layer._parameters.values()) and not isinstance(layer, BATCH_NORMS):
                nearest = layer
            dropout = _drops_out(layer)
            if not path or dropout or (isinstance(layer, BATCH_NORMS) and layer.track_running_stats):
                lineage = [weakref.ref(layers[path[:depth]]) for depth in range(len(path), -1, -1)] + above
                parent = layers[path[:-1]]
                # An input dropout, as in a LoRA adapter, belongs with the layers beside it.
                owner = nearest if any(each is nearest for _, each in module_inspection.tree(parent)) else parent
                found.append(ModeSensitiveLayer(self._models.name_of(layer), dropout, lineage, weakref.ref(owner)))
        return found[:1] + found[1 :: len(found) // MAX_LAYERS + 1]

    def snapshot(self, survey: list[ModeSensitiveLayer]) -> tuple[LayerMode, ...]:
        return tuple([self._state(modal, layer) for modal in survey if (layer := modal.lineage[0]()) is not None])

    def _state(self, modal: ModeSensitiveLayer, layer: nn.Module) -> LayerMode:
        training = module_inspection.is_training(layer)
        if training and not len(self._switches):
            return LayerMode(modal.name, modal.dropout, True, None, False, False, None, False, True)
        switches = [(self._switches.get(m), m) for link in modal.lineage if (m := link()) is not None]
        known = [(switch, module) for switch, module in switches if switch is not None]
        # After a validation, Lightning undoes its `eval()` by giving each layer its flag back.
        known = [
            (s, module)
            for s, module in known
            if s.training or not (s.by_library and module_inspection.is_training(module))
        ]
        switch, target = max(known, key=lambda pair: pair[0].order, default=(None, None))
        trained = training or _is_trained(modal.nearest())
        if switch is None or switch.training != training:
            alone = switch is not None or not training
            return LayerMode(modal.name, modal.dropout, training, None, alone, False, None, False, trained)
        return LayerMode(
            modal.name,
            modal.dropout,
            training,
            switch.site,
            target is layer,
            switch.by_library,
            switch.evaluated_at,
            switch.step == self._clock.step,
            trained,
        )


def _drops_out(layer: nn.Module) -> bool:
    stacked = isinstance(layer, nn.RNNBase) and layer.num_layers > 1
    named = "p" if isinstance(layer, DROPOUTS) else "dropout"
    rate = vars(layer).get(named) if named == "p" or stacked or isinstance(layer, nn.MultiheadAttention) else None
    return isinstance(rate, int | float) and rate > 0


def _is_trained(layer: nn.Module | None) -> bool:
    first = None if layer is None else next(module_inspection.named_parameters(layer), None)
    return first is not None and first[1].requires_grad
