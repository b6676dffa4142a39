"""On a measured step, read the gradients before and after the backward pass, and finish the step's tape."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradsleuth.capture.control.bus import EventBus, RecordedPass
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.core import values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.patches import Leave
from gradsleuth.capture.core.readings import Readout
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.loop.optimizers import Optimizers
from gradsleuth.capture.loop.scaler import Scalers
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.registry import ParameterRegistry, TrackedParameter
from gradsleuth.capture.tape import graph
from gradsleuth.capture.tape.graph import Graph
from gradsleuth.capture.tape.program import Program
from gradsleuth.capture.tape.recorder import Recorder
from gradsleuth.facts.measurements import MaskedDrift, MeasuredBackward, ParameterSnapshot
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.facts.tape import Tape, Value

MAX_GRAD_NODES = 1_000_000  # Nodes of `torch.autograd.grad` calls that are remembered until the next step.


@dataclass
class PassStart:
    graph: Graph
    before: ParameterSnapshot
    scale: float | None
    restored: set[Parameter]
    drift: dict[Parameter, MaskedDrift]
    recorder: Recorder | None
    roots: list[Value]
    program: Program | None
    seeded_by_itself: bool
    after: ParameterSnapshot | None = None
    """The snapshot from when the pass has returned. `samples` are of the gradients at that moment."""
    samples: dict[TrackedParameter, Readout[Tensor | None]] = field(default_factory=dict)


@dataclass(eq=False)
class PassMeasurer:
    _clock: StepClock
    _bus: EventBus
    _instrumentation: Instrumentation
    _registry: ParameterRegistry
    _models: Models
    _optimizers: Optimizers
    _scalers: Scalers
    _boundary: ErrorBoundary
    _graph: Graph | None = None
    """The graph of the measured pass that is running."""
    _differentiated: set[int] | None = None
    """The nodes that `torch.autograd.grad` has reached since the previous measured step."""

    def begin(self, roots: Sequence[Any], gradients: Sequence[Any]) -> PassStart:
        instrumentation = self._instrumentation
        instrumentation.drop_full_tape()
        recorder = instrumentation.recorder
        taping = recorder is not None and not recorder.overflowed and instrumentation.tape_boundary.enabled
        self._graph = walked = self._new_graph(recorder if taping else None)
        with instrumentation.measurement():
            if recorder is not None:
                recorder.custom.leave()
            walked.add(roots)
            if not walked.complete:
                self._give_up_tape()
                recorder = None
            if recorder is not None and not taping:
                walked.protect(graph.walk(roots))
            self._optimizers.refresh_all()
            active = list(self._registry.active)
            self._models.describe(active)
            before = instrumentation.begin_snapshot(None, weights=True)
            tensors = [root for root in roots if isinstance(root, Tensor)]
            described = [recorder.inspect(root) for root in tensors] if recorder is not None else []
            program = recorder.take_program(described) if recorder is not None else None
            scale = self._scalers.factor_in(roots, walked.sequences)
        if taping:
            instrumentation.shorten_tape()
        instrumentation.reads.begin_pass(walked.written)
        seeded = len(roots) == len(gradients) == 1 and roots[0] is gradients[0] and roots[0].numel() == 1
        recorder = recorder if taping else None
        start = PassStart(walked, before, scale, set(), {}, recorder, described, program, seeded)
        with instrumentation.measurement():
            samples = {tracked: tracked.weights.reading for tracked in active}
            self._registry.backlog.then(functools.partial(_note_weights, start, samples))
        return start

    def add_nested_pass(self, roots: Sequence[Any]) -> None:
        """Include a pass that runs inside the measured one, as reentrant checkpointing starts."""
        if self._graph is not None:
            with self._instrumentation.measurement():
                self._graph.add(roots)
            if not self._graph.complete:
                self._give_up_tape()

    def note_grad_call(self, roots: Sequence[Any]) -> Leave | None:
        """Remember the nodes that `torch.autograd.grad` reaches, so that their terms do not count as unused."""
        instrumentation = self._instrumentation
        if not instrumentation.measuring and instrumentation.recorder is None:
            return None
        protected = self._new_graph(None)
        with instrumentation.measurement():
            nodes = graph.walk(roots)
            if self._clock.step or instrumentation.recorder is not None:
                recent = self._differentiated if len(self._differentiated or ()) < MAX_GRAD_NODES else None
                self._differentiated = (recent or set()) | {node._sequence_nr() for node in nodes}
            if not nodes.complete:
                self._give_up_tape()
            if instrumentation.recorder is not None:
                protected.protect(nodes)
        return lambda _: protected.release()

    def release(self, start: PassStart, *, succeeded: bool) -> None:
        """Remove our hooks, close the tape and begin to read the gradients, as soon as the engine has returned."""
        self._graph = None
        start.graph.release()
        self._instrumentation.close_tape()
        if succeeded:
            with self._instrumentation.measurement():
                self._models.describe(t for t in start.graph.reached if not t.parameter.shape or t.parameter.sharded)
                start.after = self._instrumentation.begin_snapshot(None)
                start.samples = {
                    t: sample for t in list(self._registry.active) if (sample := _read_gradient(t)) is not None
                }

    def publish(self, start: PassStart, site: Site | None, loss: float | None) -> None:
        with self._instrumentation.measurement():
            self._bus.publish(self._measure(start, site, loss))
        self._publish_tape(start, site, refused=False)

    def publish_failure(self, start: PassStart, site: Site | None, roots: Sequence[Any]) -> None:
        """If backward raised because the loss requires no gradient, the tape can show why, so it is still published."""
        if any(isinstance(root, Tensor) and not root.requires_grad for root in roots):
            self._publish_tape(start, site, refused=True)

    def _new_graph(self, recorder: Recorder | None) -> Graph:
        return Graph(self._registry, self._boundary, recorder, self._instrumentation.earlier_creators)

    def _give_up_tape(self) -> None:
        """Nodes that were not walked cannot be shielded from the interceptor, which could change their results."""
        reason = f"a step's graph is over {graph.MAX_DEPTH:,} nodes deep, or has over {graph.MAX_NODES:,}"
        self._instrumentation.note_cap(f"{reason}: only its latest nodes were walked")
        self._instrumentation.close_tape(reason)

    def _measure(self, start: PassStart, site: Site | None, loss: float | None) -> MeasuredBackward:
        walked, reads = start.graph, self._instrumentation.reads
        after, samples = start.after or self._instrumentation.begin_snapshot(None), start.samples
        self._registry.backlog.finish()
        written = set()
        for tracked in list(self._registry.active):
            parameter = tracked.parameter
            old, new = start.before.gradients.get(parameter), after.gradients.get(parameter)
            # FSDP fills in `.grad` itself, on tensors that are not part of the graph.
            changed = new is not None and (old is None or new.replaced or new.norm != old.norm)
            if (parameter.sharded or tracked in walked.unused) and new is not None and new.norm == 0:
                changed = False  # FSDP1 and `nn.DataParallel` give zeros to the parameters that they have not used.
            if tracked in walked.written or (changed and (tracked not in walked.reached or not walked.hooked)):
                written.add(parameter)
                if tracked in samples:
                    tracked.mask.note_computed(samples[tracked].get())
        differentiated, self._differentiated = self._differentiated, None
        return MeasuredBackward(
            self._clock.step,
            site,
            loss,
            start.before,
            after,
            {tracked.parameter: use for tracked, use in walked.reached.items()},
            written,
            start.scale,
            walked.sequences | (differentiated or set()),
            differentiated is not None,
            self._optimizers.in_step,
            start.seeded_by_itself,
            reads.take_hook_registered() or walked.has_user_hooks,
            reads.end_pass(),
            start.restored,
            start.drift,
        )

    def _publish_tape(self, start: PassStart, site: Site | None, *, refused: bool) -> None:
        instrumentation, recorder, walked = self._instrumentation, start.recorder, start.graph
        if recorder is None or recorder.overflowed or recorder.skip_reason or not walked.complete:
            return
        if not instrumentation.tape_boundary.enabled:
            return
        tape = Tape(
            self._clock.step + refused,
            site,
            recorder.operators,
            recorder.storages,
            start.roots,
            walked.nodes,
            walked.custom_backwards,
            recorder.model_calls,
            refused,
            recorder.functions,
            start.program is not None,
            compiled=bool(recorder.compiled_at),
            compiled_at=next(iter(recorder.compiled_at), None),
        )
        with instrumentation.measurement():
            recorder.backlog.finish()
            if refused:
                self._models.describe(tracked for _, tracked in self._registry.alive())
            self._bus.publish(tape, RecordedPass(start.program, recorder.custom.recordings))


def _note_weights(start: PassStart, samples: dict[TrackedParameter, Readout[Tensor | None]]) -> None:
    for tracked, sample in samples.items():
        if tracked.weights.was_restored(sample.get()):
            start.restored.add(tracked.parameter)
        if (drift := tracked.mask.drift(sample.get())) is not None:
            start.drift[tracked.parameter] = drift
        tracked.note_if_cleared(start.before)


def _read_gradient(tracked: TrackedParameter) -> Readout[Tensor | None] | None:
    """Under `no_sync` a sharded parameter's gradient is whole, so its elements do not match the shard's."""
    parameter, tensor = tracked.parameter, tracked.get()
    if tensor is None or parameter.sharded or not (parameter.optimizers and tracked.sampled):
        return None
    gradient = values.gradient_of(tensor) if tensor.is_leaf or tensor.retains_grad else None
    return None if gradient is None else values.read_sample(gradient)
