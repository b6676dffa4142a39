"""Put all of capture in place, and take it all away again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from gradsleuth.capture import autopsy, internals
from gradsleuth.capture.backward import BackwardPasses
from gradsleuth.capture.checkpoints import Checkpoints
from gradsleuth.capture.clipping import Clipping
from gradsleuth.capture.crashes import Crashes, kills_the_device
from gradsleuth.capture.feed import Feed
from gradsleuth.capture.freezes import Freezes
from gradsleuth.capture.fsdp_wrapping import Wrapping
from gradsleuth.capture.guard import Guard
from gradsleuth.capture.optimizers import Optimizers
from gradsleuth.capture.patches import Fuse, Patches, never_compile
from gradsleuth.capture.retention import Retention
from gradsleuth.capture.scaler import Scalers
from gradsleuth.capture.scene import Budget, Listener, Scene
from gradsleuth.capture.schedulers import Schedulers
from gradsleuth.capture.shards import Shards
from gradsleuth.facts.measurements import Gap, LastLook


class Attachment:
    def __init__(self, listener: Listener, budget: Budget) -> None:
        self.scene = Scene(listener, budget)
        self.feed = Feed(self.scene)
        self._guard = Guard(self.scene)
        self._retention = Retention(self.scene, self.feed.calls)
        self._crashes = Crashes(self.scene, self._retention.timeline)
        self._patches = Patches(self.scene.fuse)

    def attach(self) -> None:
        self.scene.fuse.run(self._attach)

    def _attach(self) -> None:
        scene, patches = self.scene, self._patches
        internals.require("capture")
        never_compile(Fuse.run.__code__, nor_its_callees=True)
        optimizers = Optimizers(scene, self._guard)
        scalers = Scalers(scene, optimizers)
        passes = BackwardPasses(scene, optimizers, scalers, self._guard, self.feed, self._retention)
        for part in (scene.registry, scene.models, scene.attention, optimizers, scalers, passes, self.feed):
            part.install(patches)
        self._retention.install(patches)
        self._crashes.install(patches, optimizers)
        autopsy.install(patches)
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
        self.scene.fuse.run(self._look_last, crash)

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
            scene.emit(LastLook(scene.look(weights=True).moved))

    def relax(self) -> None:
        """Leave nothing on that costs time, until the next step asks for it."""
        self.scene.attention.tape_fuse.run(self.scene.attention.relax)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The wrappers stay, and only pass calls on."""
        scene = self.scene
        attention, intact = scene.attention, scene.fuse.intact
        measuring, following, relaxed = attention.measuring, attention.following, attention.relaxed
        scene.fuse.run(self.feed.calls.end_evaluation)
        self.relax()
        scene.fuse.intact = False
        try:
            yield
        finally:
            scene.fuse.intact, attention.relaxed = intact, relaxed
            scene.fuse.run(attention.measure, measuring)
            scene.fuse.run(attention.follow, following)
            scene.fuse.run(scene.emit, Gap())

    def detach(self) -> None:
        """Wrappers that the program has kept hold of only pass calls on from here."""
        self.scene.fuse.intact = False
        self._patches.undo()
        self.scene.attention.tape_fuse.intact = False
