"""The clock: every backward pass, however it was started, goes through `_engine_run_backward`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.control.scene import Scene
from gradsleuth.capture.core import values
from gradsleuth.capture.core.frames import OWN_FRAMES, user_site
from gradsleuth.capture.core.patches import FAILED, Leave, Patches
from gradsleuth.capture.core.values import in_backward
from gradsleuth.capture.data.feed import Feed
from gradsleuth.capture.loop.optimizers import Optimizers
from gradsleuth.capture.loop.scaler import Scalers
from gradsleuth.capture.memory.retention import Retention
from gradsleuth.capture.numerics import deferred
from gradsleuth.capture.numerics.guard import GuardedPass, NanGuard
from gradsleuth.capture.tape import graph
from gradsleuth.capture.tape.graph import Graph
from gradsleuth.capture.tape.program import Program
from gradsleuth.capture.tape.recorder import Recorder
from gradsleuth.facts.loop import Backward
from gradsleuth.facts.measurements import MaskedDrift, MeasuredBackward, ParameterSnapshot, SamplingGap
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.facts.tape import Tape, Value
from gradsleuth.facts.timing import StepPart


@dataclass
class _Measured:
    graph: Graph
    before: ParameterSnapshot
    scale: float | None
    restored: set[Parameter]
    drift: dict[Parameter, MaskedDrift]
    recorder: Recorder | None
    roots: list[Value]
    program: Program | None
    seeded_by_itself: bool = False


class BackwardPasses:
    def __init__(
        self, scene: Scene, optimizers: Optimizers, scalers: Scalers, guard: NanGuard, feed: Feed, retention: Retention
    ) -> None:
        self._scene, self._optimizers, self._scalers, self._guard, self._feed = scene, optimizers, scalers, guard, feed
        self._retention = retention
        self._graph: Graph | None = None
        self._differentiated: set[int] | None = None

    def install(self, patches: Patches) -> None:
        place = (torch.autograd, "_engine_run_backward")
        self._scene.habits.shortcut_backward(patches, *place, lambda: patches.observe(*place, self._enter))

    def _enter(self, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        scene, roots, accumulates = self._scene, args[0], kwargs.get("accumulate_grad")
        if accumulates and not args[3] and scene.is_coasting():  # Not `create_graph`.
            return self._guarded(args, user_site(sys._getframe(OWN_FRAMES)), None, waits=False)
        if in_backward():
            if accumulates and self._graph is not None:
                with scene.measurement():
                    self._graph.add(roots)
                if not self._graph.whole:
                    self._give_up_tape()
            return None if accumulates else self._differentiate(roots)
        if accumulates and scene.is_ours():
            return self._begin_step(args)
        return functools.partial(self._leave_other, args, None if accumulates else self._differentiate(roots))

    def _leave_other(self, args: list[Any], leave: Leave | None, result: object) -> None:
        if leave is not None:
            leave(result)
        if result is not FAILED:
            self._retention.other_pass_ended(args)

    def _begin_step(self, args: list[Any]) -> Leave:
        scene, roots = self._scene, args[0]
        scene.attention.coasts_until = 0
        if scene.stopwatch.running:
            scene.stopwatch.mark(StepPart.OURS)
        self._feed.calls.end_evaluation()
        followed = scene.attention.active
        scene.tick()
        site, waits = user_site(), followed or scene.attention.measuring or self._guard.is_due()
        if waits:
            self._guard.fetch()
        self._feed.pass_begins(site, roots, followed=followed)
        for hook in scene.before_pass:
            hook(site, roots)
        measured = self._measure_before(roots) if scene.attention.measuring else None
        if measured is not None and len(roots) == len(args[1]) == 1 and roots[0] is args[1][0]:
            measured.seeded_by_itself = roots[0].numel() == 1
        leave = self._guarded(args, site, measured, waits=waits)
        if scene.stopwatch.running:
            scene.stopwatch.mark(StepPart.BACKWARD)
        return leave

    def _guarded(self, args: list[Any], site: Site | None, measured: _Measured | None, *, waits: bool) -> Leave:
        """Only a step that `waits` for an accelerator anyway has its loss read there and then."""
        roots, scalers = args[0], self._scalers
        loss = scalers.true_loss(roots, anywhere=waits)
        on_device = (waits or loss is None) and len(roots) == 1 and deferred.is_on_device(roots[0])
        if on_device and not waits:
            self._guard.defer(roots[0], site, scalers.scale_in_use())
        watch = self._guard.before(roots, site, loss, scalers.is_scaling)
        return functools.partial(self._leave, args, site, loss, on_device, measured, watch)

    def _new_graph(self, recorder: Recorder | None) -> Graph:
        scene = self._scene
        return Graph(scene.registry, scene.boundary, recorder, scene.attention.earlier_creators)

    def _differentiate(self, roots: Sequence[Any]) -> Leave | None:
        """`torch.autograd.grad` is no step, but it uses the terms that it reaches."""
        scene = self._scene
        if not scene.attention.measuring and scene.attention.recorder is None:
            return None
        hooks = self._new_graph(None)
        with scene.measurement():
            nodes = graph.walk(roots)
            if scene.step or scene.attention.recorder is not None:
                recent = self._differentiated if len(self._differentiated or ()) < 1_000_000 else None
                self._differentiated = (recent or set()) | {node._sequence_nr() for node in nodes}
            if not nodes.whole:
                self._give_up_tape()
            if scene.attention.recorder is not None:
                hooks.protect(nodes)
        return lambda _: hooks.release()

    def _give_up_tape(self) -> None:
        """What has not been walked cannot be shielded from the interceptor."""
        reason = f"a step's graph is over {graph.MAX_DEPTH:,} nodes deep, or has over {graph.MAX_NODES:,}"
        self._scene.attention.sampled[f"{reason}: only its latest nodes were walked"] = None
        self._scene.attention.close_tape(reason)

    def _measure_before(self, roots: Sequence[Any]) -> _Measured:
        scene = self._scene
        scene.attention.drop_full_tape()
        recorder = scene.attention.recorder
        taping = recorder is not None and not recorder.overflowed and scene.attention.tape_boundary.enabled
        self._graph = walked = self._new_graph(recorder if taping else None)
        with scene.measurement():
            if recorder is not None:
                recorder.custom.leave()
            walked.add(roots)
            if not walked.whole:
                self._give_up_tape()
                recorder = None
            if recorder is not None and not taping:
                walked.protect(graph.walk(roots))
            self._optimizers.refresh_all()
            active = list(scene.registry.active)
            scene.models.describe(active)
            before = scene.look(weights=True)
            restored = {tracked.parameter for tracked in active if tracked.weights.was_restored()}
            drifts = {tracked.parameter: tracked.mask.drift(tracked.weights.sample) for tracked in active}
            for tracked in active:
                gradient = before.gradients.get(tracked.parameter)
                if gradient is None or gradient.norm == 0:
                    tracked.mask.note_cleared()
            tensors = [root for root in roots if isinstance(root, Tensor)]
            described = [recorder.inspect(root) for root in tensors] if recorder is not None else []
            program = recorder.take_program(described) if recorder is not None else None
            scale = self._scalers.factor_in(roots, walked.sequences)
        scene.attention.reads.begin_pass(walked.written)
        drift = {parameter: drift for parameter, drift in drifts.items() if drift is not None}
        return _Measured(walked, before, scale, restored, drift, recorder if taping else None, described, program)

    def _leave(
        self,
        args: list[Any],
        site: Site | None,
        loss: float | None,
        on_device: bool,
        measured: _Measured | None,
        watch: GuardedPass | None,
        result: object,
    ) -> None:
        scene = self._scene
        self._graph = None
        if scene.stopwatch.running:
            scene.stopwatch.end(succeeded=result is not FAILED)
        if measured is not None:
            measured.graph.release()
            scene.attention.close_tape()
        if watch is not None:
            self._guard.after(watch, succeeded=result is not FAILED)
        if result is FAILED:
            scene.attention.reads.end_pass()
            if measured is not None and any(isinstance(root, Tensor) and not root.requires_grad for root in args[0]):
                self._emit_tape(site, measured, refused=True)
            scene.emit(SamplingGap())
            return
        scene.step += 1
        scene.emit(fact := Backward(scene.step, site, loss, scene.models.modes(), scene.models.layout(), on_device))
        if scene.step < scene.attention.coasts_until:
            self._retention.note_step(site, args)
            if loss is not None and watch is None and not self._scalers.has_scaled:
                scene.habits.form(fact)
            return
        if measured is not None:
            with scene.measurement():
                scene.emit(self._measure_after(site, loss, measured))
            self._emit_tape(site, measured, refused=False)
        for hook in scene.after_pass:
            hook()
        scene.attention.follow(scene.budget.following.wants_step(scene.step))
        scene.attention.guard(scene.budget.following.wants_guard(scene.step))
        scene.attention.open_tape()
        if scene.step >= scene.stopwatch.due:
            scene.stopwatch.begin(scene.step, StepPart.OPTIMIZER if self._optimizers.in_step else StepPart.OTHER)
        self._retention.step_ended(site, args)
        scene.plan()

    def _measure_after(self, site: Site | None, loss: float | None, measured: _Measured) -> MeasuredBackward:
        scene, walked = self._scene, measured.graph
        scene.models.describe(t for t in walked.reached if not t.parameter.shape or t.parameter.sharded)
        after = scene.look()
        written = set()
        for tracked in list(scene.registry.active):
            parameter, tensor = tracked.parameter, tracked.get()
            old, new = measured.before.gradients.get(parameter), after.gradients.get(parameter)
            # FSDP fills in `.grad` itself, on tensors that are no part of the graph.
            changed = new is not None and (old is None or new.replaced or new.norm != old.norm)
            if parameter.sharded and new is not None and new.norm == 0:
                changed = False  # FSDP1 gives zeros to whatever a unit has not used.
            if tracked in walked.written or (changed and (tracked not in walked.reached or not walked.hooked)):
                written.add(parameter)
                gradient = values.gradient_of(tensor) if tensor is not None and new is not None else None
                # Under `no_sync` the gradient is whole, and its elements are not those of the shard.
                if gradient is not None and parameter.optimizers and not parameter.sharded and tracked.sampled:
                    tracked.mask.note_computed(gradient)
        differentiated, self._differentiated = self._differentiated, None
        return MeasuredBackward(
            scene.step,
            site,
            loss,
            measured.before,
            after,
            {tracked.parameter: use for tracked, use in walked.reached.items()},
            written,
            measured.scale,
            walked.sequences | (differentiated or set()),
            differentiated is not None,
            self._optimizers.in_step,
            measured.seeded_by_itself,
            scene.attention.reads.take_tap() or walked.tapped,
            scene.attention.reads.end_pass(),
            measured.restored,
            measured.drift,
        )

    def _emit_tape(self, site: Site | None, measured: _Measured, *, refused: bool) -> None:
        scene, recorder, walked = self._scene, measured.recorder, measured.graph
        if recorder is None or recorder.overflowed or not walked.whole or not scene.attention.tape_boundary.enabled:
            return
        tape = Tape(
            scene.step + refused,
            site,
            recorder.operators,
            recorder.storages,
            measured.roots,
            walked.nodes,
            walked.custom_backwards,
            recorder.model_calls,
            refused,
            recorder.functions,
            measured.program is not None,
        )
        scene.recordings, scene.program = recorder.custom.recordings, measured.program
        try:
            with scene.measurement():
                if refused:
                    scene.models.describe(tracked for _, tracked in scene.registry.alive())
                scene.emit(tape)
        finally:
            scene.recordings, scene.program = {}, None
