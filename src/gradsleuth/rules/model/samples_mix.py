"""One sample's output depends on the other samples of its batch.

The program uses `view` where it needs `permute`, or a recurrent or attention layer treats the batch axis as the
sequence because `batch_first` is not set. gradsleuth replays the forward pass with one sample changed, and follows that
change through the operators. The rule does not report batch normalisation, graph networks, or other arithmetic that
mixes samples. Attention across the batch is only a note if the model also attends within each sample, as axial
attention does, or if it reads each sample with another layer and then swaps the axes on purpose.

Bad:

    model[2].register_forward_hook(lambda layer, given, scores: scores.t().reshape(16, 3))
    for x, y in batches:
        train_on(x, y)

Good:

    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches:
        train_on(x, y)
"""

import dataclasses
import math

from gradsleuth.analysis.graph import paths, predictions
from gradsleuth.analysis.graph.alignment import Alignments
from gradsleuth.analysis.graph.flow import Flow, union
from gradsleuth.analysis.graph.probing import PROBED_TAPE, ProbeSchedule
from gradsleuth.facts.requests import Alteration, ChangedElements, Replay, Replayed, ReplayEffect
from gradsleuth.facts.tape import LayerCall, ModelCall, Operator, Value
from gradsleuth.rules import wording
from gradsleuth.rules.base import Component, Rule, Severity, on

MIN_SAMPLES = 3  # Smaller batches are not checked.

_RESHAPES = frozenset({"view", "_unsafe_view", "_reshape_alias"})
_RECURRENT = ("LSTM", "GRU", "RNN")
_SEQUENCE_LAYERS = (*_RECURRENT, "MultiheadAttention")


@dataclasses.dataclass
class _Probe:
    request: Replay
    flow: Flow
    call: ModelCall
    axis_known: bool
    """Whether the one axis that is probed is known to be the batch axis."""


class SamplesMix(Rule):
    name = "model/samples-mix"
    examines = "replayed forward pass"
    if_absent = "each batch holds a single sample"
    requires = (Component.LOADERS,)
    explains = ("model/future-leak",)
    needs_tapes = PROBED_TAPE

    def start(self) -> None:
        self._schedule = ProbeSchedule()
        self._probe: _Probe | None = None
        self._skip_reason = "no line that calls backward was recorded twice; train for more steps"

    @on(Alignments)
    def on_alignments(self, fact: Alignments) -> None:
        flow, site = fact.flow, fact.flow.tape.site
        if not self._schedule.is_due(flow):
            return
        calls = [call.replica or call for call in paths.training_calls(flow)]
        calls = [call for call in calls if call.inputs and len(call.inputs[0].shape) > 1]
        if not calls or not flow.tape.replayable:
            self._skip_reason = "the forward pass was not kept for a replay"
            if not calls:
                self._skip_reason = "no module was called on a batch with two or more axes"
            self.decline(self._skip_reason, site)
            return
        self._schedule.note_probed(flow)
        self.examined(site, count=0)
        call, goal = calls[0], _output_to_compare(flow, calls)
        if goal is None:
            self.decline("the model returns only its loss, which does not show the result for each sample")
            return
        batch, known = call.inputs[0], _batch_axis(fact, call)
        pooled = [axis for axis in (0, 1) if len(goal[0].shape) == 2 and goal[0].shape[0] == batch.shape[axis]]
        axes = [known] if known is not None else pooled or [0, 1]
        if batch.shape[axes[0]] < MIN_SAMPLES:
            if batch.shape[axes[0]] > 1:
                self.decline(f"a batch needs at least {MIN_SAMPLES} samples to show which of them mix")
            return
        # Two samples are changed in turn: one at an end can be all that a layer reads, or have no later one to reach.
        places = [(axis, index) for axis in axes for index in (1, batch.shape[axis] - 1) if batch.shape[axis] > index]
        alterations = tuple(Alteration(batch, call.operators.start, axis, ((None, index),)) for axis, index in places)
        self._request_replay(_Probe(Replay(alterations, *goal), flow, call, known is not None))

    @on(Replayed)
    def on_replayed(self, answer: Replayed) -> None:
        probe = self._probe
        if probe is None or answer.request is not probe.request:
            return
        self._probe = None
        if all(effect.goal is None for effect in answer.effects):
            reason = answer.skip_reason or "its shapes depend on the data, or its samples are all alike"
            self.decline(f"the forward pass cannot be replayed: {reason}")
            return
        self.examined(count=not answer.request.trace)
        results = list(zip(answer.request.alterations, answer.effects, strict=False))
        moved = [(a, e) for a, e in results if e.goal is not None and e.goal.share]
        mixed = [(a, e) for a, e in moved if e.goal is not None and not _is_confined(e.goal, a)]
        # Attention across the batch leaves the output unchanged if the output is read at a constant token.
        given, output = probe.call.inputs[0].shape, answer.request.goal.shape
        if not moved and len(output) == 2 and output[0] == given[0] != given[1]:
            mixed = [(a, e) for a, e in results if a.axis == 0]
        if not mixed or {a.axis for a, _ in mixed} < {a.axis for a, _ in moved}:
            return
        if not answer.request.trace:
            request = dataclasses.replace(answer.request, alterations=tuple(a for a, _ in mixed), trace=True)
            self._request_replay(dataclasses.replace(probe, request=request))
            return
        # The batch axis is the one along which the change stays confined for longest.
        culprits = [(found, a, e) for a, e in mixed if (found := _culprit(probe.flow, a, e)) is not None]
        for culprit, alteration, effect in sorted(culprits, key=lambda each: (-each[0].index, each[1].axis)):
            if self._judge(probe, culprit, alteration, effect):
                return

    def why_not_checked(self) -> str | None:
        unprobed = None if self._schedule.probed else self._skip_reason
        return super().why_not_checked() or unprobed

    def _request_replay(self, probe: _Probe) -> None:
        self._probe = probe
        self.send(probe.request)

    def _judge(self, probe: _Probe, culprit: Operator, alteration: Alteration, effect: ReplayEffect) -> bool:
        """Report the operator if it mixes the samples by mistake, and return whether it was reported."""
        samples, goal, layer = alteration.value.shape[alteration.axis], effect.goal, _sequence_layer(culprit)
        if goal is None or not any(size % samples == 0 for size in goal.shape[:2]):
            return False  # The output does not have an entry for each sample.
        is_batch_axis = probe.axis_known or goal.shape[0] == samples
        if layer is not None and is_batch_axis and _is_batched(probe, layer, effect, samples):
            site, related = wording.built_at(layer) or culprit.site, [(culprit.site, "the layer is called here")]
            message = f"{layer.name} treats the batch axis as the sequence, so samples mix"
            batch_first = culprit.within is not None and bool(culprit.within.batch_first)
            fix = "match batch_first to the input's layout" if batch_first else "pass batch_first=True"
            across = _may_attend_across(probe.flow, layer, samples, batch_first=batch_first)
            valid_as = ["this is right if the layer is meant to attend across the batch"] if across else []
        elif layer is None and goal.share and _is_mistaken_reshape(probe.flow, culprit, samples):
            shapes = [wording.shape(value.shape) for value in (culprit.inputs[0], culprit.outputs[0])]
            site, related = culprit.site, []
            message = f"reshaping {shapes[0]} to {shapes[1]} mixes the samples of a batch"
            fix = "move axes with permute() or transpose() first; view() and reshape() keep the order of the elements"
            normalises = culprit.within is not None and culprit.within.kind.endswith("Norm")
            valid_as = ["this is right if the layer normalises groups of samples together"] if normalises else []
        else:
            return False
        self.report(
            Severity.NOTE if valid_as else Severity.WARNING,
            message,
            at=site,
            fix=fix,
            related=[*related, (probe.call.site, f"the model is given {wording.shape(alteration.value.shape)} here")],
            parameters=probe.flow.parameters(union(map(probe.flow.live_of, probe.flow.tape.roots))),
            details=[f"with sample {alteration.places[0][1]} of {samples} changed, {_movement(goal)}", *valid_as],
            evidence={"operator": wording.operator(culprit.name), "samples": samples, "rows_moved": goal.spans[0]},
        )
        return True


def _output_to_compare(flow: Flow, calls: list[ModelCall]) -> tuple[Value, int] | None:
    """Return the value to compare after a replay, and the index of the operator before which it is read.

    The value is the last model's output or, if the model returns only a loss, the input of that loss.
    """
    call = calls[-1] if calls[-1].inputs[0].requires_grad else calls[0]
    outputs = [value for value in call.outputs if value.requires_grad and paths.size(value) > 1]
    if outputs:
        return outputs[0], call.operators.stop
    given = [(loss.input, loss.first) for loss in paths.losses(flow)]
    given += [(scoring.predictions, scoring.operator.index) for scoring in predictions.scorings(flow)]
    return next((each for each in given if flow.live_of(each[0])), None)


def _batch_axis(fact: Alignments, call: ModelCall) -> int | None:
    """Return the axis of the model's first input along which the samples lie, if the tape shows it."""
    flow, batch = fact.flow, call.inputs[0]
    for alignment in fact.found:
        if alignment.sequence.shape == batch.shape and alignment.offset > 0:
            return 1 - alignment.time_axis
    source = flow.maker(paths.base(flow, batch))
    if source is None or source.outputs[0].shape != batch.shape or source.outputs[0].strides != batch.strides:
        return None
    loader = call.batch.loader if call.batch is not None else None
    collated = source.name == "stack" and loader is not None and loader.shuffles and not any(source.numbers)
    picked = source.name == "index" and len(source.inputs) == 2 and source.inputs[1].shape == batch.shape[:1]
    return 0 if collated or (picked and source.inputs[0].shape[1:] == batch.shape[1:]) else None


def _is_confined(changed: ChangedElements, alteration: Alteration) -> bool:
    """Return whether the change stays within the altered sample's part of some axis, as a block or with a stride."""
    samples, index = alteration.value.shape[alteration.axis], alteration.places[0][1]
    return not changed.share or any(
        span * samples <= size and (size % samples or index in (start * samples // size, start % samples))
        for span, start, size in zip(changed.spans, changed.starts, changed.shape, strict=True)
    )


def _culprit(flow: Flow, alteration: Alteration, effect: ReplayEffect) -> Operator | None:
    """Return the operator that first spreads the change: going back from the output, the first with confined inputs."""
    spread = {index for index, changed in effect.trace.items() if not _is_confined(changed, alteration)}
    index = max(spread, default=None)
    while index is not None and (parents := spread.intersection(flow.parents.get(index, ()))):
        index = min(parents)
    return None if index is None else flow.operators[index]


def _sequence_layer(operator: Operator) -> LayerCall | None:
    layer = operator.within
    if layer is None or layer.kind not in _SEQUENCE_LAYERS:
        return None
    return layer.parent if layer.parent is not None and layer.parent.kind.startswith("Transformer") else layer


def _is_batched(probe: _Probe, layer: LayerCall, effect: ReplayEffect, samples: int) -> bool:
    """Return whether the layer is given a batch. A single sequence or set has no batch axis, or one of length 1."""
    inside = (o for index in effect.trace if _sequence_layer(o := probe.flow.operators[index]) is layer)
    given = (value for o in inside for value in o.inputs if value.parameter is None and len(value.shape) > 1)
    shape = next((value.shape[:-1] for value in given), ())
    if samples not in shape:
        return False
    return (len(shape) == 2 and 1 not in shape) or (probe.axis_known and layer.kind in _RECURRENT)


def _may_attend_across(flow: Flow, layer: LayerCall, samples: int, *, batch_first: bool) -> bool:
    """Return whether an attention layer that runs across the batch may be meant to, since others read each sample."""
    if layer.kind in _RECURRENT:
        return False
    attentions = (o for o in flow.path if _is_attention(flow, o))
    if any(o.inputs[0].shape[-2] not in (1, samples) for o in attentions):
        return True
    inside = [operator for operator in flow.path if _is_inside(operator, layer)]
    given = (value for operator in inside[:1] for value in operator.inputs if flow.live_of(value) and not value.leaf)
    swapped = any(o.name in ("transpose", "permute") for value in given for o in paths.views_behind(flow, value))
    recurrent = any(o.within is not None and o.within.kind in _RECURRENT for o in flow.path)
    return batch_first and swapped and recurrent


def _is_attention(flow: Flow, operator: Operator) -> bool:
    weights = operator.name in ("_softmax", "_safe_softmax") and operator.index not in flow.head
    return (weights or operator.name.startswith("_scaled_dot_product")) and len(operator.inputs[0].shape) > 2


def _is_inside(operator: Operator, layer: LayerCall) -> bool:
    return operator.within is not None and layer in (operator.within, operator.within.parent)


def _is_mistaken_reshape(flow: Flow, operator: Operator, samples: int) -> bool:
    """Return whether the operator is a reshape whose result has an axis that could be taken for the batch axis.

    A reshape that splits the batch into groups has no such axis.
    """
    builtin_norm = operator.within is not None and operator.within.builtin and "Norm" in operator.within.kind
    if operator.name not in _RESHAPES or builtin_norm:
        return False
    if any(reader.name.endswith("batch_norm") for reader in flow.readers[operator.index]):
        return False  # Ghost batch normalisation regroups the samples.
    shape = operator.outputs[0].shape
    if math.prod(shape[:2]) == samples:
        return False
    return samples in shape or any(size % samples == 0 for size in shape[:-1])


def _movement(goal: ChangedElements) -> str:
    if not goal.share:
        return "the other samples changed inside the layer, and that sample's own output did not change"
    rows = f"{goal.spans[0]} of {goal.shape[0]} rows" if goal.spans[0] > 1 else f"row {goal.starts[0]}"
    return f"{rows} of the output moved, by up to {wording.figure(goal.largest)}"
