"""All that watches what goes into a model: loaders, seeds, calls, batches and labels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradsleuth.capture.control.scene import Scene
from gradsleuth.capture.core import clock
from gradsleuth.capture.core.patches import Patches
from gradsleuth.capture.data.batches import Batches
from gradsleuth.capture.data.loaders import Loaders
from gradsleuth.capture.data.samplers import Samplers
from gradsleuth.capture.data.seeds import Seeds
from gradsleuth.capture.data.training_batches import TrainingBatches
from gradsleuth.capture.loop.model_calls import ModelCalls
from gradsleuth.facts.subjects import Site


class Feed:
    def __init__(self, scene: Scene) -> None:
        self._scene, self._loaders = scene, Loaders(scene)
        self._batches = Batches(scene, self._loaders)
        self._seeds = Seeds(scene, self._batches)
        self.calls = ModelCalls(scene, self._batches)
        self.training_batches = TrainingBatches(self._batches)

    def install(self, patches: Patches) -> None:
        for part in (self._loaders, Samplers(self._scene, self._loaders), self._seeds, self.calls):
            part.install(patches)

    def pass_begins(self, site: Site | None, roots: Sequence[Any], *, followed: bool) -> None:
        scene, batch = self._scene, None
        if followed:
            start = clock.now()
            training_batch = self.training_batches.take(scene.step + 1, site, roots)
            batch = training_batch.batches[-1] if training_batch.batches else None
            scene.emit(training_batch)
            scene.budget.following.charge(clock.now() - start)
        elif self._batches.pending:
            self._batches.pending.clear()
        self._seeds.pass_begins(batch)
