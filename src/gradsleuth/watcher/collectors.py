"""Put all of capture in place, and take it all away again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from gradsleuth.capture.control.scene import Budget, Listener, Scene
from gradsleuth.capture.core import internals
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.patches import Patches, never_compile
from gradsleuth.capture.crash.crashes import Crashes, kills_the_device
from gradsleuth.capture.data.feed import Feed
from gradsleuth.capture.fsdp.freezes import Freezes
from gradsleuth.capture.fsdp.shards import Shards
from gradsleuth.capture.fsdp.wrapping import Wrapping
from gradsleuth.capture.loop.backward import BackwardPasses
from gradsleuth.capture.loop.checkpoints import Checkpoints
from gradsleuth.capture.loop.clipping import Clipping
from gradsleuth.capture.loop.optimizers import Optimizers
from gradsleuth.capture.loop.scaler import Scalers
from gradsleuth.capture.loop.schedulers import Schedulers
from gradsleuth.capture.memory.retention import Retention
from gradsleuth.capture.numerics.guard import NanGuard
from gradsleuth.capture.tape import saved_tensors
from gradsleuth.facts.measurements import FinalSnapshot, SamplingGap


class Collectors:
    def __init__(self, listener: Listener, budget: Budget) -> None:
        self.scene = Scene(listener, budget)
        self.feed = Feed(self.scene)
        self._guard = NanGuard(self.scene)
        self._retention = Retention(self.scene, self.feed.calls)
        self._crashes = Crashes(self.scene, self._retention.timeline)
        self._patches = Patches(self.scene.boundary)

    def attach(self) -> None:
        self.scene.boundary.run(self._attach)

    def _attach(self) -> None:
        scene, patches = self.scene, self._patches
        internals.require("capture")
        never_compile(ErrorBoundary.run.__code__, nor_its_callees=True)
        optimizers = Optimizers(scene, self._guard)
        scalers = Scalers(scene, optimizers)
        passes = BackwardPasses(scene, optimizers, scalers, self._guard, self.feed, self._retention)
        for part in (scene.registry, scene.models, scene.attention, optimizers, scalers, passes, self.feed):
            part.install(patches)
        self._retention.install(patches)
        self._crashes.install(patches, optimizers)
        saved_tensors.install(patches)
        Checkpoints(scene).install(patches)
        Schedulers(scene, optimizers, patches).install()
        Clipping(scene).install(patches)
        Shards(scene).install(patches)
        Wrapping(scene).install(patches)
        Freezes(scene).install(patches)
        scene.attention.measure(True)
        scene.attention.follow(True)

    def look_last(self, crash: BaseException | None) -> None:
        """`crash` is the error that ended the program, if one did."""
        self.scene.boundary.run(self._look_last, crash)

    def _look_last(self, crash: BaseException | None) -> None:
        scene = self.scene
        self.feed.calls.end_evaluation()
        scene.attention.relax()
        self._retention.look_last()
        if crash is not None:
            self._crashes.explain(crash)
        if kills_the_device(crash):
            return
        self._guard.look_last(crashed=crash is not None)
        with scene.measurement():
            scene.models.describe(list(scene.registry.active))
            scene.emit(FinalSnapshot(scene.look(weights=True).moved))

    def relax(self) -> None:
        """Leave nothing on that costs time, until the next step asks for it."""
        self.scene.attention.tape_boundary.run(self.scene.attention.relax)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The wrappers stay, and only pass calls on."""
        scene = self.scene
        attention, enabled = scene.attention, scene.boundary.enabled
        measuring, following, relaxed = attention.measuring, attention.following, attention.relaxed
        scene.boundary.run(self.feed.calls.end_evaluation)
        self.relax()
        scene.boundary.enabled = False
        try:
            yield
        finally:
            scene.boundary.enabled, attention.relaxed = enabled, relaxed
            scene.boundary.run(attention.measure, measuring)
            scene.boundary.run(attention.follow, following)
            scene.boundary.run(scene.emit, SamplingGap())

    def detach(self) -> None:
        """Wrappers that the program has kept hold of only pass calls on from here."""
        self.scene.boundary.enabled = False
        self._patches.undo()
        self.scene.attention.tape_boundary.enabled = False
