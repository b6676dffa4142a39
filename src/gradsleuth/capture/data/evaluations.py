"""Recognise the evaluations of trained models, keep samples of some of them, and publish how they compare."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradsleuth.capture.control.bus import BusStage, EventBus
from gradsleuth.capture.control.hooks import LoopHooks
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.core import internals, readings, statistics, timer, values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.budget import Budget, Work
from gradsleuth.capture.core.patches import Patches
from gradsleuth.capture.core.readings import Readout
from gradsleuth.capture.data import model_samples, scores
from gradsleuth.capture.data.loaders import MAX_LABELS, Loaders
from gradsleuth.capture.data.model_samples import Samples
from gradsleuth.capture.data.recorded_evaluation import ForwardPass, RecordedEvaluation
from gradsleuth.capture.data.trained_models import TrainedModel, TrainedModels
from gradsleuth.capture.tape.recorder import Recorder
from gradsleuth.facts.base import on
from gradsleuth.facts.data.batches import Batch, Model, TrainingBatch
from gradsleuth.facts.data.evaluations import EvaluationComparison, EvaluationsCompared
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Operator

GROWTH = 2  # A line's evaluation is sampled again once the number of steps has grown by this factor.
UNLABELLED_GROWTH = 16  # A line that has shown no labels, such as a teacher's or an agent's, waits this much longer.
URGENT_FACTOR = 20  # A new line, or one with a fault, may take this many times the fixed seconds of the budget.
MAX_LINES = 64  # At most this many lines are remembered.
MAX_OPEN = 3  # This many evaluations may take turns, as those of a model and its average do.
MAX_PER_STEP = 16  # At most this many are sampled between two steps.
FIRST_ELEMENTS, LATER_ELEMENTS = 1 << 22, 1 << 17  # This much is copied of the first call, and of each later one.
MAX_SAMPLE_ELEMENTS = 1 << 20  # Larger samples, of over 4 MB each, are not copied.
MAX_BATCH = 128  # After a call with more samples, one of another size is taken for another dataset.
METRIC_OPERATORS = 200  # The labels are looked for in this many operators after a call.
MAX_TAPED_CALLS = 48  # Labels that no dataloader delivers are looked for after this many calls.

_Line = tuple[Model, tuple[Site, ...]]


class _AwaitedLabels(NamedTuple):
    samples: Samples
    output: Readout[Tensor]
    """A copy of the call's whole output."""
    shape: torch.Size

    def may_be_compared_in(self, operands: tuple[Tensor, ...]) -> bool:
        """Neither predictions nor labels outnumber the outputs, and the labels take no gradient."""
        fit = all(self.shape[0] <= each.numel() <= self.shape.numel() for each in operands)
        return fit and not all(each.requires_grad for each in operands)


@dataclass(eq=False)
class Evaluations:
    """An evaluation is the calls of a trained model, or of a copy of it, from one line, that lead to no backward pass.

    Evaluations between two steps are all sampled or none, since one that scores well changes what another one means.
    """

    _bus: EventBus
    _hooks: LoopHooks
    _instrumentation: Instrumentation
    _loaders: Loaders
    _compare: Callable[[RecordedEvaluation, set[int]], EvaluationComparison]
    """This gets an evaluation, and the digests of the training samples."""
    boundary: ErrorBoundary
    own_tape: Callable[[], Recorder | None] = field(default_factory=lambda: lambda: None)
    """This returns the latest tape that was opened only for the sake of a comparison, while that exists."""
    _trained: TrainedModels = field(default_factory=TrainedModels)
    _training_lines: set[tuple[Model, tuple[Site, ...], bool]] = field(default_factory=set)
    """The lines whose calls have led to a backward pass, each with the mode of the model."""
    _sampled_at: dict[_Line, int] = field(default_factory=dict)
    _open: dict[_Line, RecordedEvaluation] = field(default_factory=dict)
    _running: RecordedEvaluation | None = None
    _awaited: dict[RecordedEvaluation, _AwaitedLabels] = field(default_factory=dict)
    _comparisons: list[EvaluationComparison] = field(default_factory=list)
    _begun: int = 0
    """The number of evaluations that have been sampled since the latest step."""
    _has_fault: bool = False
    _budget: Budget = field(default_factory=lambda: Budget(Work.EVALUATION_SAMPLES))

    def install(self, patches: Patches) -> None:
        self.boundary.run(internals.require, "evaluations")
        self._hooks.inspectors.append(functools.partial(self.boundary.run, self._on_operator))
        self._hooks.before_pass.append(lambda *_: self.boundary.run(self._training_goes_on))
        self._bus.subscribe(BusStage.SAMPLING, self, self.boundary)
        patches.on_undo(self._open.clear)

    @property
    def wants_more(self) -> bool:
        """Whether any further evaluation before the next step is to be sampled."""
        return 0 < self._begun < MAX_PER_STEP and self._budget.has_room(2 * URGENT_FACTOR)

    def call_begins(self, batch: Batch, module: nn.Module, arguments: object) -> None:
        line, self._running = (batch.model, batch.stack), None
        if not batch.shape or math.prod(batch.shape[1:]) > MAX_SAMPLE_ELEMENTS:
            return
        trained = self._trained.find(batch.model, module)
        if trained is not None and not batch.rows and trained.latest.batch.rows:
            trained.has_input_gradients = True
        if batch.grad_enabled and (trained is None or self._is_training_call(batch)):
            self._trained.note_rows(batch)
            if trained is not None:
                self._training_goes_on()
            if self._trained.wants(batch):
                with values.unobserved():
                    self._trained.call_begins(batch, module, arguments, self._loaders.latest(batch.step).labels)
        elif trained is not None and batch.rows:
            evaluation = self._open.get(line)
            if evaluation is not None and not _continues(evaluation, batch):
                self._close(line)
            if line in self._open or self._is_due(line, batch.step):
                self._keep(line, batch, trained, module, arguments)

    def call_returns(self, batch: Batch, result: object) -> None:
        evaluation, self._running = self._running, None
        if self._trained.is_waiting_for(batch):
            with values.unobserved():
                self._trained.call_returns(batch, result)
        if evaluation is None:
            return
        samples, recorder = evaluation.kept[-1], self._instrumentation.recorder
        with self._work():
            output = model_samples.output_of(batch, result)
            if evaluation.forward is not None and evaluation.calls == 1 and recorder is not None:
                evaluation.forward.finish(recorder, output)
            if output is None or output.numel() > FIRST_ELEMENTS:
                return
            if output.numel() <= samples.stride * (FIRST_ELEMENTS if evaluation.calls == 1 else LATER_ELEMENTS):
                samples.set_outputs(output)
            position = evaluation.label_position
            if position is not None and position < len(samples.delivered_labels):
                samples.set_labels(samples.delivered_labels[position])
            elif evaluation.calls == 1 or (evaluation.saw_metric and evaluation.calls <= MAX_TAPED_CALLS):
                self._awaited[evaluation] = _AwaitedLabels(
                    samples, Readout(Tensor.float, readings.copy_of(output)), output.shape
                )
        if self._awaited and (recorder := self._tape()) is not None and recorder is self.own_tape():
            recorder.max_operators = len(recorder.operators) + METRIC_OPERATORS

    @on(TrainingBatch)
    def on_training_batch(self, fact: TrainingBatch) -> None:
        for batch in fact.batches:
            evaluation = self._open.get((batch.model, batch.stack))
            if batch is fact.batches[-1] or (evaluation is not None and _may_be_training(evaluation)):
                self._note_training_line(batch)
        if self._trained.is_sampling:
            with values.unobserved():
                self._trained.pass_begins(fact)

    def finish(self) -> None:
        """Compare the open evaluations with training, and publish all comparisons since the latest step."""
        for line in list(self._open):
            self._close(line)
        for comparison in self._comparisons:
            comparison.others_missed = not self.wants_more
        comparisons, self._comparisons, self._begun = self._comparisons, [], 0
        if comparisons:
            self._has_fault = any(each.recovery or each.unmoved_layers for each in comparisons)
            self._bus.publish(EvaluationsCompared(comparisons))

    def _is_training_call(self, batch: Batch) -> bool:
        """A line may serve both training and evaluation, and then only the dataloader tells them apart."""
        is_new_data = batch.loader is not None and not batch.loader.trains
        return (batch.model, batch.stack, batch.mode.training) in self._training_lines and not is_new_data

    def _note_training_line(self, batch: Batch) -> None:
        self._open.pop((batch.model, batch.stack), None)
        if len(self._training_lines) >= MAX_LINES:
            self._training_lines.clear()
        self._training_lines.add((batch.model, batch.stack, batch.mode.training))

    def _training_goes_on(self) -> None:
        if self._begun:
            for evaluation in list(filter(_may_be_training, self._open.values())):
                self._note_training_line(evaluation.batch)
            self.finish()

    def _is_due(self, line: _Line, step: int) -> bool:
        if self._begun:
            return self.wants_more
        latest = self._sampled_at.get(line)
        if latest is None or self._has_fault:
            is_soon = latest is not None and step < latest + max(latest // 8, 1)
            return not is_soon and self._budget.has_room(URGENT_FACTOR)
        return step >= GROWTH * latest and self._budget.has_room(URGENT_FACTOR if step >= GROWTH**2 * latest else 1)

    def _keep(self, line: _Line, batch: Batch, trained: TrainedModel, module: nn.Module, arguments: object) -> None:
        evaluation = self._open.get(line) or self._begin(line, batch, trained)
        self._awaited.pop(evaluation, None)
        if not evaluation.count_call() or (evaluation.calls > 1 and evaluation.is_unlabelled):
            return
        is_first = evaluation.calls == 1
        recorder = self._tape() if is_first else None
        with self._work():
            inputs, delivered = model_samples.inputs_of(batch, arguments), self._loaders.latest(batch.step).labels
            evaluation.kept.append(
                model_samples.take(batch, inputs, delivered, FIRST_ELEMENTS if is_first else LATER_ELEMENTS)
            )
            self._running = evaluation
            if is_first:
                evaluation.inspect(module)
                if batch.loader is None and scores.MIN_SAMPLES <= batch.shape[0] <= MAX_LABELS:
                    evaluation.labels_nearby = model_samples.labels_in_variables(batch.shape[0])
            # The tape of a step keeps its own forward pass, of which this call may turn out to be a part.
            is_free = self._instrumentation.standalone or not _may_be_training(evaluation)
            if recorder is not None and recorder.program is None and is_free:
                evaluation.forward = ForwardPass.begin(recorder, inputs)
                if evaluation.is_copy and (original := trained.module()) is not None:
                    evaluation.forward.note_original(recorder, module, original)

    def _begin(self, line: _Line, batch: Batch, trained: TrainedModel) -> RecordedEvaluation:
        if len(self._open) >= MAX_OPEN:
            self._close(next(iter(self._open)))
        if len(self._sampled_at) >= MAX_LINES:
            self._sampled_at.clear()
        self._sampled_at[line], self._begun = batch.step, self._begun + 1
        self._open[line] = RecordedEvaluation(batch, trained, batch.loader.passes if batch.loader else 0)
        return self._open[line]

    def _close(self, line: _Line) -> None:
        evaluation = self._open.pop(line)
        self._awaited.pop(evaluation, None)
        if evaluation.is_unlabelled:
            self._sampled_at[line] = UNLABELLED_GROWTH * evaluation.batch.step
        start = timer.now()
        self._comparisons.append(comparison := self._compare(evaluation, self._trained.rows))
        # Replays have a budget of their own.
        self._budget.charge(0.0 if comparison.replayed or comparison.recovery else timer.now() - start)

    def _tape(self) -> Recorder | None:
        if self._instrumentation.recorder is None:
            self._instrumentation.open_standalone_tape()
            if (opened := self._instrumentation.recorder) is not None:
                self.own_tape = weakref.ref(opened)
        return None if self._instrumentation.tapes_another_thread else self._instrumentation.recorder

    def _on_operator(self, entry: Operator, _: Any, args: tuple[Any, ...], __: dict[str, Any]) -> None:
        """Take the labels from the first operator that compares a call's predictions with something."""
        task = scores.task_of(entry.name) if self._awaited else None
        if task is None or len(args) < 2 or not all(isinstance(each, Tensor) for each in args[:2]):
            return
        with self._work():
            if not all(map(statistics.is_plain, args[:2])):
                return
            if not any(each.may_be_compared_in(args[:2]) for each in self._awaited.values()):
                return
            first, second = (
                _with_same_broadcast(*pair) for pair in zip(readings.on_host(*args[:2]), args[:2], strict=True)
            )
            outputs = {each: kept.output.get() for each, kept in self._awaited.items()}
            found = {each: scores.labels_in(entry.name, first, second, output) for each, output in outputs.items()}
            matches = [(each, labels) for each, labels in found.items() if labels is not None]
            if any(not labels.equal(matches[0][1]) for _, labels in matches):
                return  # The predictions of two models are compared with each other.
            for evaluation, labels in matches:
                samples = self._awaited.pop(evaluation).samples
                if evaluation.task in (None, task):
                    samples.set_labels(labels)
                    evaluation.task, evaluation.saw_metric = task, True
                    evaluation.label_position = samples.position_of(labels)

    @contextlib.contextmanager
    def _work(self) -> Iterator[None]:
        start = timer.now()
        with values.unobserved():
            yield
        self._budget.charge(timer.now() - start)


def _with_same_broadcast(copy: Tensor, operand: Tensor) -> Tensor:
    """A copy from an accelerator is contiguous and detached, but `labels_in` tells labels by these two properties."""
    if copy is operand:
        return operand
    strides = [own if theirs else 0 for own, theirs in zip(copy.stride(), operand.stride(), strict=True)]
    return copy.as_strided(copy.shape, strides).detach().requires_grad_(operand.requires_grad)


def _may_be_training(evaluation: RecordedEvaluation) -> bool:
    """Calls with gradients, in the mode of training, are an evaluation only if they go through a dataloader."""
    batch = evaluation.batch
    iterates = evaluation.calls > 1 and batch.loader is not None and not batch.loader.trains
    is_in_training_mode = batch.mode.training or not evaluation.trained.latest.batch.mode.training
    return batch.grad_enabled and is_in_training_mode and not iterates


def _continues(evaluation: RecordedEvaluation, batch: Batch) -> bool:
    """Return whether a call belongs to the same pass over the same data. One with the first input again does not."""
    first, loader = evaluation.batch, batch.loader
    if loader is None:
        fits = batch.shape[0] == first.shape[0] or batch.shape[0] < first.shape[0] <= MAX_BATCH
        return first.loader is None and batch.digest != first.digest and fits
    return loader is first.loader and loader.passes == evaluation.passes
